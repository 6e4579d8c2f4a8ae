"""The records in a bundle's `manifest.json`. docs/formats.md describes them."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import Field

from mtid_runtime.bundle.encoder import EncoderSpec
from mtid_runtime.bundle.follower import FollowerSpec
from mtid_runtime.bundle.knowledge import Knowledge
from mtid_runtime.core.precisions import Precision
from mtid_runtime.core.records import Record
from mtid_runtime.core.vocabulary import check_sizes

FORMAT = "mtid-bundle"
FORMAT_VERSION = 3

GraphName = Literal[
    "classifier", "interpolation", "conditioning", "denoise", "planner", "encoder", "guide"
]

# The graphs of MTID, of a diffusion model without interpolation, of a model that plans in one
# pass, and of a guide alone, in run order.
PIPELINES: tuple[tuple[GraphName, ...], ...] = (
    ("classifier", "interpolation", "denoise"),
    ("classifier", "conditioning", "denoise"),
    ("planner",),
    (),
)
# Graphs with one input and one output, which run on their own, outside a plan's pipeline.
SIDE_GRAPHS: tuple[GraphName, ...] = ("encoder", "guide")


def _check_inside(path: str) -> None:
    parts = PurePosixPath(path)
    if parts.is_absolute() or ".." in parts.parts or not parts.parts or set(path) & {"\\", "\0"}:
        raise ValueError(f"files names {path!r}, which is outside the bundle")


@dataclass(frozen=True)
class Tensor(Record):
    """A named first axis is dynamic: `batch`, or `queries` beside a batch of samples."""

    name: str
    dtype: Literal["float32", "int32"]
    shape: tuple[str | int, ...]

    def __post_init__(self) -> None:
        fixed = self.shape[1:] if self.shape[:1] in (("batch",), ("queries",)) else self.shape
        if not self.shape or any(isinstance(size, str) or size < 1 for size in fixed):
            raise ValueError(f"shape must be positive sizes after a batch axis, not {self.shape}")

    @property
    def dynamic(self) -> bool:
        return isinstance(self.shape[0], str)

    def sized(self, batch: int, queries: int | None = None) -> tuple[int, ...]:
        axes = {"batch": batch, "queries": batch if queries is None else queries}
        return tuple(axes[size] if isinstance(size, str) else size for size in self.shape)


@dataclass(frozen=True)
class GraphFile(Record):
    path: str
    weight_bytes: int  # read by one run
    cpu_path: str | None = None  # the same graph with fewer operators, for ONNX Runtime alone
    least_onnxruntime: str | None = None  # the release that `cpu_path`, or else `path`, needs

    def __post_init__(self) -> None:
        for path in self.paths:
            _check_inside(path)

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if self.cpu_path is None else (self.path, self.cpu_path)


@dataclass(frozen=True)
class GraphSpec(Record):
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    files: dict[Precision, GraphFile]


@dataclass(frozen=True)
class Schedule(Record):
    alphas_cumprod: tuple[Annotated[float, Field(ge=0, lt=1)], ...]
    times: tuple[int, ...]  # of the DDIM steps, in order

    def __post_init__(self) -> None:
        if not self.times or any(not 0 <= time < len(self.alphas_cumprod) for time in self.times):
            raise ValueError("times must be indices into alphas_cumprod")


@dataclass(frozen=True)
class StoredFile(Record):
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Source(Record):
    checkpoint: str
    sha256: str
    mtid_version: str
    weights_sha256: str | None = None  # of the planner and the guide; not in formats 1 and 2


@dataclass(frozen=True)
class Verification(Record):
    """How one precision compares with the untouched PyTorch model. Agreements are in percent."""

    max_abs_error: float | None  # None if a score was not finite
    plan_agreement: float  # a tie agrees either way
    identical_plans: float  # no allowance for ties
    queries: int
    plans: int
    min_agreement: float
    passed: bool
    computed_on: str
    kept_in_fp32: tuple[str, ...] = ()
    encoder_cosine: float | None = None
    guide_error: float | None = None  # the largest, in its evidence
    kept_in_int8: tuple[str, ...] = ()  # of an INT4 bundle
    by_plans: bool = False  # in a fast bundle, where even FP32 has no bound on its error


@dataclass(frozen=True)
class StepSearch(Record):
    """The evidence behind `--ddim-steps auto`."""

    min_agreement: float
    plans: int
    agreement: tuple[float, ...]  # with the ten-step plans, for 1, 2, ... steps
    samples: int
    distinct_plans: float  # mean over queries, among `samples` samples
    distinct_plans_at_ten: float


@dataclass(frozen=True)
class QueryCounts(Record):
    """The queries behind `verification` and `step_search`, by kind."""

    validation: int = 0  # windows of validation videos, as they are
    perturbed_training: int = 0
    random: int = 0  # noise at the features' scale


@dataclass(frozen=True)
class FastSearch(Record):
    """What `--fast` chose and measured. `verification` has each precision's agreement."""

    min_agreement: float  # the one budget, against the untouched ten-step model
    precision: Precision  # the CPU's default; the bytes and times are its
    dropped: tuple[str, ...]  # the modules that went with their residual branches
    narrowed: tuple[tuple[str, int], ...]  # layers that became two thin ones, with the rank
    untouched_times: tuple[int, ...]  # of the ten-step model's DDIM steps, if it has any
    weight_bytes: int  # read by one plan
    exact_weight_bytes: int
    plan_ms: float  # on the machine that exported it
    exact_plan_ms: float
    samples: int
    distinct_plans: float  # mean over queries, among `samples` samples
    exact_distinct_plans: float
    searched_on: QueryCounts
    back_offs: int  # candidates that passed the search's queries, and missed on the judge's


@dataclass(frozen=True)
class Manifest(Record):
    model: str
    horizon: int
    observation_dim: int
    window: str
    feature_rms: float | None
    tasks: tuple[str, ...]
    steps: tuple[str, ...]
    task_mask: tuple[tuple[int, ...], ...]
    schedule: Schedule | None
    encoder: EncoderSpec | None
    graphs: dict[GraphName, GraphSpec]
    source: Source
    verification: dict[Precision, Verification]
    step_search: StepSearch | None
    files: dict[str, StoredFile]
    guide: Knowledge | None = None
    judged_on: QueryCounts | None = None  # format 1 was judged on plain training queries
    fast: FastSearch | None = None
    follower: FollowerSpec | None = None  # its arrays are in follower.npz

    def __post_init__(self) -> None:
        check_sizes(self.horizon, self.observation_dim, self.tasks, self.steps, self.task_mask)
        for path in self.files:
            _check_inside(path)
        pipeline = set(self.graphs) - set(SIDE_GRAPHS)
        if pipeline not in map(set, PIPELINES) or not (pipeline or "guide" in self.graphs):
            raise ValueError(f"graphs {', '.join(self.graphs)} do not make a planner")
        if ("denoise" in self.graphs) != (self.schedule is not None):
            raise ValueError("schedule must be given if, and only if, there is a denoise graph")
        if ("encoder" in self.graphs) != (self.encoder is not None):
            raise ValueError("encoder must be given if, and only if, there is an encoder graph")
        if self.guide is not None and "guide" not in self.graphs:
            raise ValueError("guide needs a guide graph")
        if self.follower is not None and self.guide is None:
            raise ValueError("follower needs a guide")
        if self.fast is not None and self.fast.precision not in self.precisions:
            raise ValueError("fast.precision must be one that the graphs have")

    @property
    def pipeline(self) -> tuple[GraphName, ...]:
        return next(names for names in PIPELINES if all(name in self.graphs for name in names))

    @property
    def precisions(self) -> tuple[Precision, ...]:
        return tuple(next(iter(self.graphs.values())).files)

    @property
    def ddim_steps(self) -> int:
        """Runs of the last graph in one plan."""
        return len(self.schedule.times) if self.schedule else 1

    @property
    def untouched_schedule(self) -> Schedule | None:
        """That of the PyTorch plans which the bundle stands for."""
        if self.schedule is None or self.fast is None:
            return self.schedule
        return Schedule(self.schedule.alphas_cumprod, self.fast.untouched_times)

    @property
    def untouched_steps(self) -> int:
        return len(schedule.times) if (schedule := self.untouched_schedule) else 1

    def weight_bytes(self, precision: Precision) -> int:
        """Bytes of weights that one plan reads."""
        runs = {name: self.ddim_steps if name == "denoise" else 1 for name in self.pipeline}
        return sum(
            self.graphs[name].files[precision].weight_bytes * count
            for name, count in (runs or {"guide": 1}).items()
        )
