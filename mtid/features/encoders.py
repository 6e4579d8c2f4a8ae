"""What feature extraction and export need of an encoder, and how one is found.

Each kind is imported when it is asked for, so that `mtid` starts without PyTorch or onnx.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from mtid_runtime.bundle.encoder import EncoderSpec
from mtid_runtime.core.arrays import Floats
from mtid_runtime.errors import EncoderError

if TYPE_CHECKING:
    import onnx

DEFAULT_ENCODER = "facebook/dinov2-small"


class Encoder(Protocol):
    spec: EncoderSpec
    input_name: str
    output_name: str

    def encode(self, pixels: Floats) -> Floats:
        """A batch of prepared images or clips to features, (batch, width)."""

    def to_onnx(self) -> "onnx.ModelProto": ...


def load_encoder(source: str, revision: str | None = None) -> Encoder:
    """A folder with `encoder.json`, a Hugging Face model's folder, or such a model's name."""
    from mtid.features.onnx_encoder import DECLARATION, OnnxEncoder

    if (Path(source) / DECLARATION).is_file():
        return OnnxEncoder(Path(source))
    from mtid.features.hub_encoder import HubEncoder

    return HubEncoder(source, revision)


def load_recorded_encoder(spec: EncoderSpec, source: str | None = None) -> Encoder:
    """The very encoder that `spec` describes, from `source` if it has moved."""
    encoder = load_encoder(source or spec.source, spec.revision)
    if not encoder.spec.same_features(spec):
        raise EncoderError(
            f"The weights or preprocessing of {encoder.spec.source} are not those that made the "
            f"training features ({spec.source}). Give the original's folder with --encoder."
        )
    return encoder
