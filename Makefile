PYTHON ?= python3
BIN := .venv/bin
# TensorRT-RTX has wheels for x86-64 only. Elsewhere, its tests skip.
EXTRAS := all,dev$(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(shell echo ,rtx))
# constraints.txt pins what was tested, on Python 3.11. Other versions resolve their own.
PINS = $(if $(filter 3.11.%,$(shell $(BIN)/python -V)),-c constraints.txt)
# What `make gpu-wheels` gathers, and for which machine. That one brings PyTorch and NumPy.
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
GPU_PACKAGES ?= packaging pydantic rich typer
INSTALLED := $(shell command -v mtid-bench)$(wildcard $(BIN)/mtid-bench)
OFFLINE := build/offline

.PHONY: demo test lint check-install gpu-check gpu-wheels

demo: .venv/installed
	$(BIN)/mtid-demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install: .venv/installed
	$(BIN)/pytest -m install

# An install that is already there is used as it is: a Jetson's is made by hand.
ifeq ($(if $(INSTALLED),,$(wildcard wheels/*.whl)),)
gpu-check: $(if $(INSTALLED),,.venv/installed)
	PATH="$$PATH:$(BIN)" mtid-bench gpu-check
else
gpu-check:
	rm -rf $(OFFLINE)
	$(PYTHON) -m pip install --quiet --no-index --find-links wheels --no-deps \
		--target $(OFFLINE) wheels/*.whl .
	PYTHONPATH="$(CURDIR)/$(OFFLINE)$${PYTHONPATH:+:$$PYTHONPATH}" $(OFFLINE)/bin/mtid-bench gpu-check
endif

# Hatchling builds this project there.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --dest wheels -c constraints.txt --only-binary :all: \
		--python-version $(GPU_PYTHON) --platform manylinux2014_$(GPU_ARCH) \
		--platform manylinux_2_28_$(GPU_ARCH) hatchling $(GPU_PACKAGES)

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet $(PINS) --editable ".[$(EXTRAS)]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
