"""The simulator's names and arguments are those of the real libraries.

It lacks every other name, so what our code uses of each release has to be real too.
"""

import ast
import inspect
import json
import re
from pathlib import Path

import pytest

from mtid_export import engines
from mtid_runtime.backends import tensorrt
from tests.simulator import RTX, VERSIONS, install

LISTINGS = dict(zip(VERSIONS, ("8.6", "10.3", "11.4"), strict=True))


def simulated(version):
    return install(lambda *_: None, version)


def public_names(module):
    """(name, member or None, the thing itself), for all that a module offers."""
    for name, value in vars(module).items():
        if name.startswith("_"):
            continue
        yield name, None, value
        if inspect.isclass(value):
            members = getattr(value, "__members__", vars(value))
            made_by_caller = name in ("Builder", "OnnxParser", "Runtime")
            for member, thing in members.items():
                if not member.startswith("_") or (member == "__init__" and made_by_caller):
                    yield name, member, thing


def accepts(signatures, function):
    """Whether an overload starts with the function's parameters, and has defaults for the rest."""
    ours = list(inspect.signature(function).parameters)
    for signature in (re.sub("<.*?>", "default", line) for line in signatures):
        real = re.findall(r"(\w+): (?:(?!, \w+: ).)*?( = |(?=, \w+: )|\) ->)", signature)
        if [name for name, _ in real[: len(ours)]] == ours and all(
            end == " = " for _, end in real[len(ours) :]
        ):
            return True
    return False


def unreal(module, listing):
    """What a simulated module offers and a listing of the real one lacks."""
    found = []
    for name, member, thing in public_names(module):
        if member is None:
            real = name in listing["module"]
        elif (signatures := listing["classes"].get(name, {}).get(member)) is None:
            real = False
        else:
            real = not inspect.isfunction(thing) or accepts(signatures, thing)
        found += [] if real else [(name, member)]
    return found


def listing_of(real, names):
    def signatures(thing):
        return [line for line in (thing.__doc__ or "").splitlines() if "(self: " in line]

    classes = {name: getattr(real, name) for name in names if hasattr(real, name)}
    return {
        "module": dir(real),
        "classes": {
            name: {member: signatures(getattr(value, member)) for member in dir(value)}
            for name, value in classes.items()
        },
    }


@pytest.mark.parametrize("version", VERSIONS)
def test_each_release_has_the_simulators_names_and_arguments(shared, version):
    listing = json.loads((shared / f"data/tensorrt/{LISTINGS[version]}.json").read_text())
    # The listings name this class but not its members, which the next test finds in TensorRT-RTX.
    listing["classes"]["ExecutionContextAllocationStrategy"] = {"STATIC": [], "USER_MANAGED": []}
    trt = simulated(version).trt
    assert len(list(public_names(trt))) > 60
    assert unreal(trt, listing) == []

    trt.Builder.build_engine_now = trt.Builder.create_builder_config
    trt.IExecutionContext.set_input_shape = lambda self, shape, name: True
    trt.IBuilderConfig.set_timing_cache = lambda self, cache: True
    assert len(unreal(trt, listing)) == 3


def test_tensorrt_rtx_has_the_simulators_names_and_arguments():
    real, trt = pytest.importorskip("tensorrt_rtx_bindings"), simulated(RTX).trt
    assert unreal(trt, listing_of(real, [name for name in vars(trt) if name[0] != "_"])) == []


def test_our_code_names_nothing_that_the_simulator_lacks():
    """This covers lines that no test runs."""
    modules = [simulated(version).trt for version in (*VERSIONS, RTX)]
    known = {(name, member) for trt in modules for name, member, _ in public_names(trt)}
    paths = [
        path for package in (engines, tensorrt) for path in Path(package.__path__[0]).glob("*.py")
    ]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    chains = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    matches = [re.fullmatch(r"(?:[\w.]+\.)?api\.([^\W_]\w*)(?:\.([^\W_]\w*))?", c) for c in chains]
    used = {match.groups() for match in matches if match}
    assert len(used) > 15
    assert used - known == set()


def test_cuda_bindings_has_the_simulators_names_and_arguments():
    real = pytest.importorskip("cuda.bindings.driver")
    for name, member, thing in public_names(simulated("11.0.0").bindings):
        assert hasattr(getattr(real, name), member or "__doc__")
        if name.startswith("cu"):
            documented = getattr(real, name).__doc__.splitlines()[0]
            parameters = inspect.signature(thing).parameters
            assert len(parameters) == documented.count(",") + bool("()" not in documented)
            assert all(parameter in documented for parameter in parameters)
