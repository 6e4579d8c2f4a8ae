"""What feature extraction and export need of an encoder."""

from typing import TYPE_CHECKING, Protocol

from mtid_runtime.arrays import Floats
from mtid_runtime.vision.spec import EncoderSpec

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
