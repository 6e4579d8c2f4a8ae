"""Find an encoder by name or folder."""

from pathlib import Path

from mtid.features.encoder import Encoder
from mtid.features.onnx_encoder import DECLARATION, OnnxEncoder
from mtid_runtime.errors import EncoderError
from mtid_runtime.vision.spec import EncoderSpec


def load_encoder(source: str, revision: str | None = None) -> Encoder:
    """A folder with `encoder.json`, a Hugging Face model's folder, or such a model's name."""
    if (Path(source) / DECLARATION).is_file():
        return OnnxEncoder(Path(source))
    from mtid.features.hub_encoder import HubEncoder  # only this kind needs PyTorch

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
