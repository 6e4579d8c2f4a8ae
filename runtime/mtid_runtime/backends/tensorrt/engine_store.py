"""A bundle's `engines/` folder: each engine with a record of what it was built from and for.

An engine's name carries its checksum, and its record is replaced last. So at every moment the
record points at a whole engine.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from mtid_runtime.backends.program import computed_in
from mtid_runtime.bundle import ENGINES, Bundle
from mtid_runtime.bundle.manifest import GraphName
from mtid_runtime.core.atomic import write_bytes
from mtid_runtime.core.precisions import DEFAULTS, Precision
from mtid_runtime.core.records import Record, from_plain
from mtid_runtime.core.text import command_line
from mtid_runtime.errors import EngineError

# What TensorRT-RTX builds for. The first begins at the 30 series: one engine for both is slower.
ANY_RTX_GPU, RTX_20_GPU = "any RTX GPU", "any RTX 20-series GPU"
_PLAINEST_LEVEL = 0  # no generated kernels, and the first tactic that works


@dataclass(frozen=True)
class Platform(Record):
    flavour: str
    version: str
    gpu: str

    def __str__(self) -> str:
        return f"{self.flavour} {self.version} on {self.gpu}"


@dataclass(frozen=True)
class Recipe(Record):
    """How an engine is built: from which precision's graph, and at which optimisation level."""

    precision: Precision
    optimisation_level: int | None = None  # None leaves it to TensorRT

    def __str__(self) -> str:
        level = self.optimisation_level
        return self.precision + ("" if level is None else f" at optimisation level {level}")


@dataclass(frozen=True)
class Verdict(Record):
    passed: bool
    gpu: str  # that ran the self-test; it says nothing about another


@dataclass(frozen=True)
class EngineRecord(Record):
    graph_sha256: str
    engine_sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    platform: Platform
    max_batch: PositiveInt
    fallback: Recipe | None = None  # None for the usual build
    verdict: Verdict | None = None  # None until the self-test has run it
    tuned_for: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (1,)
    """The rows that each optimisation profile is tuned for, in rising order. A profile takes up
    to that many, and the last one up to `max_batch`."""

    def profile_for(self, rows: int) -> int:
        return sum(rows > tuned for tuned in self.tuned_for[:-1])

    def passed_on(self, gpu: str) -> bool | None:
        return self.verdict.passed if self.verdict and self.verdict.gpu == gpu else None


@dataclass(frozen=True)
class EngineStore:
    bundle: Bundle
    precision: Precision

    @property
    def folder(self) -> Path:
        return self.bundle.root / ENGINES

    def recipes(self, graph: GraphName) -> list[Recipe]:
        """The ways to build a graph: the usual one, then ever safer ones."""
        usual, fp32 = computed_in(graph, self.precision), "fp32" in self.bundle.manifest.precisions
        recipes = [Recipe(usual), Recipe(usual, _PLAINEST_LEVEL)]
        return [*recipes, Recipe("fp32")] if fp32 and usual != "fp32" else recipes

    def safer_recipes(self, graph: GraphName, record: EngineRecord) -> list[Recipe]:
        recipes = self.recipes(graph)
        return recipes[recipes.index(record.fallback) + 1 if record.fallback else 1 :]

    def source(self, graph: GraphName, recipe: Recipe | None) -> Precision:
        """The precision under which the manifest lists the file that a recipe compiles."""
        if recipe is None or recipe.precision == computed_in(graph, self.precision):
            return self.precision
        return recipe.precision

    def record(self, graph: GraphName, platform: Platform | None) -> EngineRecord:
        """The record of an engine built from this graph, and for `platform` if one is given."""
        path = self._record_path(graph)
        with self._reading(graph, path):
            record = from_plain(EngineRecord, json.loads(path.read_bytes()))
        path = self._engine_path(graph, record)
        known = record.fallback in (None, *self.recipes(graph))
        if not known or record.graph_sha256 != self._checksum(graph, record.fallback):
            raise self.refusal(f"{path} is stale: it was built from another graph.")
        if platform not in (None, record.platform):
            raise self.refusal(f"{path} is foreign: for {record.platform}, not {platform}.")
        return record

    def load(self, graph: GraphName, platform: Platform | None) -> tuple[EngineRecord, bytes]:
        """`record`, and its engine, which is whole."""
        record = self.record(graph, platform)
        with self._reading(graph, path := self._engine_path(graph, record)):
            engine = path.read_bytes()
        if hashlib.sha256(engine).hexdigest() != record.engine_sha256:
            raise self.refusal(f"{path} is damaged: its checksum is wrong.")
        return record, engine

    def save(
        self,
        graph: GraphName,
        engine: bytes,
        platform: Platform,
        recipe: Recipe,
        max_batch: int,
        tuned_for: tuple[int, ...],
    ) -> None:
        fallback = None if recipe == self.recipes(graph)[0] else recipe
        checksums = self._checksum(graph, fallback), hashlib.sha256(engine).hexdigest()
        record = EngineRecord(*checksums, platform, max_batch, fallback, tuned_for=tuned_for)
        path = self._engine_path(graph, record)
        write_bytes(path, engine)
        self._write(graph, record)
        for earlier in self.folder.glob(f"{graph}.{self.precision}.{'?' * 12}.engine"):
            if earlier != path:
                earlier.unlink()

    def save_verdict(self, graph: GraphName, tested: EngineRecord, verdict: Verdict | None) -> None:
        """Call it with the bundle locked. An engine built since `tested` was loaded gets none."""
        if tested.verdict != verdict and self.record(graph, None) == tested:
            self._write(graph, dataclasses.replace(tested, verdict=verdict))

    def state(self, graph: GraphName, platform: Platform | None) -> str:
        try:
            record, _ = self.load(graph, platform)
        except EngineError as error:
            return str(error)
        facts = ["whole", f"for {record.platform}", f"batches up to {record.max_batch}"]
        if record.fallback:
            facts.append(f"built in {record.fallback}")
        if verdict := record.verdict:
            facts.append(f"{'passed' if verdict.passed else 'FAILED'} on {verdict.gpu}")
        return ", ".join(facts if verdict else [*facts, "not yet tested"])

    def build_command(self, *flags: str) -> str:
        asked = () if self.precision == DEFAULTS["tensorrt"] else ("--precision", self.precision)
        return command_line("mtid-build", self.bundle.root, *asked, *flags)

    def refusal(self, problem: str, *flags: str) -> EngineError:
        return EngineError(f"{problem} Build it on this machine: {self.build_command(*flags)}")

    def next_step(self, graph: GraphName, failed: EngineRecord) -> str:
        """What to try for an engine that has failed the self-test."""
        if self.safer_recipes(graph, failed):
            return f"To try safer builds, run: {self.build_command()}"
        if computed_in(graph, self.precision) != "fp32":
            if "fp32" in self.bundle.manifest.precisions:
                fp32 = EngineStore(self.bundle, "fp32").build_command()
                return f"Build every graph in FP32, and plan with precision fp32: {fp32}"
            return (
                "Export again, adding `--precision fp16 --precision fp32`, so that "
                "mtid-build can fall back on FP32."
            )
        report = command_line("mtid-bench", "selftest", self.bundle.root, "--precision")
        meanwhile = "Put" if graph == "encoder" else "Plan with the onnxruntime back end, and put"
        return (
            f"No safer build is left. {meanwhile} the output of this in a bug report: {report} "
            f"{self.precision} --json"
        )

    @contextmanager
    def _reading(self, graph: GraphName, path: Path) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise self.refusal(f"The {graph} engine is missing: there is no {path}.") from None
        except (OSError, ValueError, RecursionError) as error:
            raise self.refusal(f"{path} is damaged: {error}.") from None

    def _write(self, graph: GraphName, record: EngineRecord) -> None:
        write_bytes(self._record_path(graph), json.dumps(dataclasses.asdict(record)).encode())

    def _checksum(self, graph: GraphName, recipe: Recipe | None) -> str:
        return self.bundle.graph_checksum(graph, self.source(graph, recipe))

    def _record_path(self, graph: GraphName) -> Path:
        return self.folder / f"{graph}.{self.precision}.json"

    def _engine_path(self, graph: GraphName, record: EngineRecord) -> Path:
        return self.folder / f"{graph}.{self.precision}.{record.engine_sha256[:12]}.engine"
