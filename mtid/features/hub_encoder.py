"""An image model in Hugging Face's format, with its own preprocessing and pooled output."""

import io
import warnings
from pathlib import Path
from typing import Any

import huggingface_hub
import onnx
import torch
import transformers
from torch import Tensor, nn

from mtid.text_files import read_json
from mtid_runtime.bundle.encoder import EncoderSpec, Preprocessing, probe_inputs
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.checksums import sha256_of
from mtid_runtime.core.progress import log
from mtid_runtime.core.records import from_plain
from mtid_runtime.errors import EncoderError

_PROCESSOR = "preprocessor_config.json"
_FILES = ["config.json", _PROCESSOR, "*.safetensors", "*.safetensors.index.json"]
_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_OWN_GRAPH = "Export it to ONNX and declare its preprocessing, as docs/video.md shows."


class _Pooled(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.model(pixel_values=pixels).pooler_output
        return features.flatten(1)


class HubEncoder:
    input_name, output_name = "pixels", "features"

    def __init__(self, source: str, revision: str | None = None) -> None:
        local = Path(source).is_dir()
        folder = Path(source).resolve() if local else _download(source, revision)
        if not _is_complete(folder):
            raise EncoderError(
                f"{source} is not an encoder. Expected config.json, {_PROCESSOR} and "
                "model.safetensors, or an ONNX file with encoder.json."
            )
        preprocessing = _read_preprocessing(folder / _PROCESSOR)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._probe = torch.from_numpy(probe_inputs(preprocessing))
        try:
            model, loading = transformers.AutoModel.from_pretrained(
                folder,
                attn_implementation="eager",
                output_loading_info=True,
                trust_remote_code=False,
            )
            if loading["missing_keys"]:  # these would be random, and differ at every load
                raise ValueError(f"it has no weights for {sorted(loading['missing_keys'])[0]}")
            self._model = _Pooled(model).float().eval()
            width = self.encode(self._probe.numpy()).shape[1]
        except Exception as error:  # whatever a model's own code raises
            raise EncoderError(
                f"{source} does not load as an image model with a pooled output ({error}). "
                + _OWN_GRAPH
            ) from None
        checksum = sha256_of(*sorted(folder.glob("*.safetensors")))
        name, commit = (str(folder), None) if local else (source, folder.name)
        self.spec = EncoderSpec(name, checksum, width, preprocessing, commit)

    @torch.no_grad()
    def encode(self, pixels: Floats) -> Floats:
        features: Floats = self._model(torch.from_numpy(pixels)).numpy()
        return features

    def to_onnx(self) -> onnx.ModelProto:
        self._fix_positions()
        buffer: Any = io.BytesIO()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # The tracing exporter writes opset 17 directly; the newer one starts at 18.
            torch.onnx.export(
                self._model,
                (self._probe,),
                buffer,
                input_names=[self.input_name],
                output_names=[self.output_name],
                dynamic_axes={self.input_name: {0: "batch"}, self.output_name: {0: "batch"}},
                opset_version=17,
                dynamo=False,
            )
        return onnx.load_from_string(buffer.getvalue())

    @torch.no_grad()
    def _fix_positions(self) -> None:
        """DINOv2 resizes its position table on every call. At one frame size, once is enough."""
        embeddings: Any = getattr(self._model.model, "embeddings", None)
        if not type(embeddings).__name__.startswith("Dinov2"):
            return
        side = self.spec.preprocessing.side
        patches = embeddings.patch_embeddings(self._probe)
        tokens = patches.new_zeros(1, 1 + patches.shape[1], patches.shape[2])
        table = embeddings.interpolate_pos_encoding(tokens, side, side).detach().clone()
        embeddings.interpolate_pos_encoding = lambda *_: table


def _is_complete(folder: Path) -> bool:
    return all(any(folder.glob(pattern)) for pattern in _FILES[:3])


def _download(name: str, revision: str | None) -> Path:
    """The model's folder in the Hugging Face cache. A cached model needs no network."""
    failure: Exception | None = None
    for cached_only in (True, False):
        if not cached_only:
            log.info("Downloading %s from Hugging Face.", name)
        try:
            folder = Path(
                huggingface_hub.snapshot_download(
                    name, revision=revision, allow_patterns=_FILES, local_files_only=cached_only
                )
            )
        except Exception as error:  # the hub's errors come from several HTTP libraries
            failure = error
            continue
        if _is_complete(folder) or not cached_only:
            return folder
    raise EncoderError(
        f"{name} is not a folder, and could not be downloaded from Hugging Face "
        f"({type(failure).__name__}). Put the model's config.json, {_PROCESSOR} and "
        "model.safetensors in a folder, and give that as --encoder FOLDER."
    )


def _read_preprocessing(path: Path) -> Preprocessing:
    config = read_json(path)
    try:
        if "crop_pct" in config:
            raise ValueError("crop_pct is not supported")
        size, crop = config["size"], config["crop_size"] if config.get("do_center_crop") else None
        by_edge = "shortest_edge" in size if isinstance(size, dict) else crop is not None
        if by_edge and crop is None:
            raise ValueError("its frames have no fixed size")
        plain = {
            "size": _square(size),
            "resize": "shortest_edge" if by_edge else "stretch",
            "crop": crop and _square(crop),
            "resample": _RESAMPLING[config.get("resample", 2)],
            "scale": config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1,
        }
        if config.get("do_normalize", True):
            plain |= {"mean": config["image_mean"], "std": config["image_std"]}
        return from_plain(Preprocessing, plain)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise EncoderError(f"{path} cannot be followed exactly ({error!r}). {_OWN_GRAPH}") from None


def _square(size: Any) -> Any:
    sides = set(size.values()) - {None} if isinstance(size, dict) else {size}
    if len(sides) != 1:
        raise ValueError(f"{size} is not square")
    return sides.pop()
