"""Convert the MTID and PDPP authors' checkpoints."""

import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from mtid.checkpoint import Checkpoint, check_checkpoint_output, save_checkpoint
from mtid.data.catalog import Catalog
from mtid.data.layouts import read_catalog
from mtid.models.build import model_from_weights, model_outline
from mtid.models.diffusion import DiffusionConfig
from mtid.models.diffusion.unet import BLOCKS
from mtid.models.registry import default_config, preset_config
from mtid.problem import Problem
from mtid.torch_files import read_torch_file
from mtid_runtime.core.atomic import sole_writer
from mtid_runtime.core.limits import check_horizon
from mtid_runtime.errors import CheckpointError, InputError, MtidWarning

_S3D_OBSERVATION_DIM, _S3D_RMS = 1536, 0.0147
_PREDICTOR = "model.ActionPredictor"
_BLOCK_NAMES = (
    *(f"downs.{level}.{index}" for level in range(3) for index in range(2)),
    *("mid_block1", "mid_block2"),
    *(f"ups.{level}.{index}" for level in range(2) for index in range(2)),
)
# Stored by the authors, and either unused or implied by `betas`.
_IGNORED = re.compile(
    rf"{_PREDICTOR}\.encoder\.conv3\.\w+|(sqrt_|log_)?\w*alphas_cumprod\w*|posterior_\w+"
)

# From our names to theirs. Every rule that matches is applied, in order.
_PLANNER_RULES: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (r"^denoiser\.unet\.time\.expand", "model.time_mlp.1"),
    (r"^denoiser\.unet\.time\.contract", "model.time_mlp.3"),
    (r"^denoiser\.unet\.blocks\.(\d+)", lambda match: f"model.{_BLOCK_NAMES[int(match[1])]}"),
    (r"^denoiser\.unet\.head", "model.final_conv.0.unit"),
    (r"^denoiser\.unet\.output", "model.final_conv.1"),
    (r"\.first\.", ".blocks.0.unit."),
    (r"\.second\.", ".blocks.1.unit."),
    (r"\.unit\.conv", ".block.0"),
    (r"\.unit\.norm", ".block.2"),
    (r"\.time\.", ".time_mlp.1."),
    (r"\.residual\.", ".residual_conv."),
    (r"\.cross\.project", ".cross_attention.linear"),
    (r"\.cross\.attention", ".cross_attention.multihead_attn"),
    (r"\.cross\.norm", ".cross_attention.layer_norm"),
    (r"\.cross\.expand", ".cross_attention.ffn.0"),
    (r"\.cross\.contract", ".cross_attention.ffn.2"),
    (r"^denoiser\.unet\.shorten\.(\d)", r"model.downs.\1.2.conv"),
    (r"^denoiser\.unet\.lengthen\.(\d)", r"model.ups.\1.2.conv"),
    (r"^denoiser\.interpolation", _PREDICTOR),
    (r"\.encoder\.0", ".encoder.conv1"),
    (r"\.encoder\.2", ".encoder.conv2"),
    (r"\.layers\.", ".transformer_blocks.0.transformer.layers."),
)
_CLASSIFIER_NAMES = {
    "transformer": {"layers": "transformer.layers", "norm": "layer_norm", "hidden": "fc1"}
    | {"narrow": "fc2", "output": "fc3"},
    "mlp": {"embedding": "fc1", "hidden": "fc2", "narrow": "fc3", "output": "fc4"},
}


class _Theirs:
    """The tensors of one of the authors' files, which keeps track of those not yet taken."""

    def __init__(self, path: Path, key: str) -> None:
        self.path = path
        stored = read_torch_file(path).get(key)
        if not isinstance(stored, dict):
            raise CheckpointError(
                f"{path} has no {key!r} weights. "
                "Are --planner and --classifier the right way round?"
            )
        self.tensors = {re.sub(r"^(module\.)+", "", str(name)): t for name, t in stored.items()}
        self._left = {name for name in self.tensors if not _IGNORED.fullmatch(name)}

    def shape(self, name: str, axis: int = 0) -> int:
        tensor = self.tensors.get(name)
        if not isinstance(tensor, Tensor) or tensor.ndim <= axis:
            raise CheckpointError(f"{self.path}: tensor {name} is missing or has too few axes.")
        return tensor.shape[axis]

    def layers(self, pattern: str) -> int:
        """How many layers are numbered so. A lone stray tensor does not make a layer."""
        found = [int(match[1]) for name in self.tensors if (match := re.match(pattern, name))]
        return 1 + max((index for index in found if found.count(index) > 2), default=0)

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.shape(name)
        if (found := tuple(self.tensors[name].shape)) != shape:
            raise CheckpointError(
                f"{self.path}: tensor {name} has shape {found}; expected {shape}. Check that both "
                "files and --data belong together."
            )
        self._left.discard(name)
        tensor: Tensor = self.tensors[name].detach().float().contiguous()
        if not tensor.isfinite().all():
            raise CheckpointError(f"{self.path}: tensor {name} holds NaN or infinity.")
        return tensor

    def check_all_taken(self) -> None:
        if self._left:
            raise CheckpointError(
                f"{self.path}: unexpected tensor {', '.join(sorted(self._left)[:5])}."
            )


def import_checkpoint(
    planner: str | Path,
    classifier: str | Path,
    data: str | Path,
    horizon: int,
    out: str | Path,
    settings: Mapping[str, object] | None = None,
) -> Checkpoint:
    """Write `out` from the authors' two files. `data` gives the task and step names only."""
    check_horizon(horizon)
    check_checkpoint_output(Path(out))
    theirs = (_Theirs(Path(planner), "ema"), _Theirs(Path(classifier), "model"))
    config, problem = _infer(*theirs, Path(data), horizon, dict(settings or {}))
    outline = model_outline(config, problem).state_dict()
    weights = {"scaler.mean": torch.zeros(problem.observation_dim), "scaler.std": torch.ones(())}
    betas = theirs[0].take("betas", (config.diffusion.steps,))
    if not ((betas > 0) & (betas < 1)).all():
        raise CheckpointError(f"{planner}: tensor betas must lie between 0 and 1.")
    weights["alphas_cumprod"] = torch.cumprod(1 - betas.double(), dim=0).float()
    if config.interpolation.enabled:
        weights |= _blend(theirs[0], problem.observation_dim)
    for name in [name for name in outline if name not in weights]:
        weights[name] = _fetch(*theirs, config, name, tuple(outline[name].shape))
    for file in theirs:
        file.check_all_taken()
    model = model_from_weights(config, problem, weights)
    checkpoint = Checkpoint(model, torch.zeros(0, 2, problem.observation_dim))
    with sole_writer(Path(out)):
        save_checkpoint(checkpoint, out)
    if config.interpolation.enabled:
        warnings.warn(
            "This model may score below its published figure. That was measured in batches, across "
            "which the released interpolation attends; here every query is planned alone.",
            MtidWarning,
            stacklevel=2,
        )
    return checkpoint


def _infer(
    planner: _Theirs, classifier: _Theirs, data: Path, horizon: int, settings: dict[str, object]
) -> tuple[DiffusionConfig, Problem]:
    mtid = any(name.startswith(_PREDICTOR) for name in planner.tensors)
    transformer = any(name.startswith("transformer.") for name in classifier.tensors)
    first = "embedding.weight" if transformer else "fc1.weight"
    width = classifier.shape(first, 1)
    sizes: dict[str, object] = {
        "data.window": "pdpp",  # the authors' code cuts it so, whatever the dataset
        "classifier.kind": "transformer" if transformer else "mlp",
        "diffusion.steps": planner.shape("betas"),
        "diffusion.mask_training_noise": False,
        "unet.width": planner.shape("model.time_mlp.1.weight", 1),
        "unet.min_group_channels": 1,
        "interpolation.attention": "self",
    }
    if transformer:
        sizes["classifier.width"] = classifier.shape(first)
        sizes["classifier.layers"] = classifier.layers(r"transformer\.layers\.(\d+)")
    if mtid:
        layers = f"{_PREDICTOR}.transformer_blocks.0.transformer.layers"
        sizes["interpolation.layers"] = planner.layers(rf"{layers}\.(\d+)")
        sizes["interpolation.feed_forward"] = planner.shape(f"{layers}.0.linear1.weight")

    columns = planner.shape("model.final_conv.1.weight")
    catalog = read_catalog(data, default_config(settings=settings).data)
    if numbering := catalog.other_numberings.get(columns - width - len(catalog.tasks)):
        settings = {**numbering, **settings}
        catalog = read_catalog(data, default_config(settings=settings).data)
    try:
        config = preset_config(
            "mtid" if mtid else "pdpp", "paper", catalog.kind, 0, sizes | settings
        )
        return cast(DiffusionConfig, config), _problem(catalog, horizon, width, columns)
    except (InputError, ValueError) as error:
        raise CheckpointError(
            f"{planner.path} (model.time_mlp.1.weight, model.final_conv.1.weight, betas) and "
            f"{classifier.path} ({first}) do not fit {data}: {error}"
        ) from None


def _problem(catalog: Catalog, horizon: int, width: int, columns: int) -> Problem:
    tasks, steps = catalog.tasks, catalog.steps
    if len(tasks) + len(steps) + width != columns:
        raise ValueError(
            f"the planner has {columns} columns, but {len(tasks)} tasks, {len(steps)} steps and "
            f"{width} observation values make {len(tasks) + len(steps) + width}."
        )
    mask = catalog.task_steps or (tuple(range(len(steps))),) * len(tasks)
    # The files do not record the features' scale; that of the published S3D features is known.
    rms = _S3D_RMS if width == _S3D_OBSERVATION_DIM and catalog.published else None
    return Problem(horizon, width, tasks, steps, mask, rms)


def _blend(planner: _Theirs, width: int) -> dict[str, Tensor]:
    """Their one blend weight per block, as our M × O matrices."""
    name = f"{_PREDICTOR}.interpolator.alpha_generator"
    logits = planner.take(f"{name}.weight", (BLOCKS, width)).sum(dim=1)
    logits += planner.take(f"{name}.bias", (BLOCKS,))
    return {
        "denoiser.interpolation.tau": torch.ones(BLOCKS, width),
        "denoiser.interpolation.blend_weight": torch.zeros(BLOCKS, width),
        "denoiser.interpolation.blend_bias": logits[:, None].repeat(1, width),
    }


def _fetch(
    planner: _Theirs,
    classifier: _Theirs,
    config: DiffusionConfig,
    name: str,
    shape: tuple[int, ...],
) -> Tensor:
    if name.startswith("classifier."):
        _, layer, rest = name.split(".", 2)
        renamed = _CLASSIFIER_NAMES[config.classifier.kind].get(layer, layer)
        return classifier.take(f"{renamed}.{rest}", shape)
    for pattern, replacement in _PLANNER_RULES:
        name = re.sub(pattern, replacement, name)
    if ".encoder.conv" in name and len(shape) == 2:  # on length 1, only the centre tap acts
        return planner.take(name, (*shape, 3))[:, :, 1].contiguous()
    return planner.take(name, shape)
