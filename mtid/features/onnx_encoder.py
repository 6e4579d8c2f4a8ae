"""A user's own image or clip encoder: an ONNX file, declared in `encoder.json`."""

from dataclasses import dataclass
from pathlib import Path

import onnx

from mtid.text_files import read_json
from mtid_runtime.backends.onnx_sessions import open_session
from mtid_runtime.bundle.encoder import EncoderSpec, Preprocessing, probe_inputs
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.checksums import sha256_of
from mtid_runtime.core.records import Record, from_plain
from mtid_runtime.errors import EncoderError

DECLARATION = "encoder.json"


@dataclass(frozen=True)
class Declaration(Record):
    preprocessing: Preprocessing
    model: str = "model.onnx"
    output: str | None = None  # the first, by default


class OnnxEncoder:
    def __init__(self, folder: Path) -> None:
        try:
            declared = from_plain(Declaration, read_json(folder / DECLARATION))
        except ValueError as error:
            raise EncoderError(f"{folder / DECLARATION}: {error}. See docs/video.md.") from None
        self._path = folder / declared.model
        if not self._path.is_file():
            raise EncoderError(f"{folder / DECLARATION} names {self._path}, which does not exist.")
        self._session = open_session(self._path)
        outputs = [output.name for output in self._session.get_outputs()]
        self.input_name: str = self._session.get_inputs()[0].name
        self.output_name: str = declared.output or outputs[0]
        if self.output_name not in outputs:
            raise EncoderError(f"{self._path} has no output {self.output_name!r}, only {outputs}.")
        width = self.encode(probe_inputs(declared.preprocessing)).shape[1]
        checksum = sha256_of(self._path, *self._external_files())
        self.spec = EncoderSpec(str(folder.resolve()), checksum, width, declared.preprocessing)

    def encode(self, pixels: Floats) -> Floats:
        try:
            features: Floats = self._session.run([self.output_name], {self.input_name: pixels})[0]
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise EncoderError(
                f"{self._path} does not take one float32 input of shape {pixels.shape}. Check "
                f"size, crop and layout in {DECLARATION}, and that the batch axis is "
                f"dynamic: {error}"
            ) from None
        if features.ndim < 2 or features.size != len(pixels) * max(features.shape[1:]):
            raise EncoderError(
                f"{self._path} gives {self.output_name} of shape {features.shape} for "
                f"{len(pixels)} inputs; expected one vector each. Name a pooled output in "
                f"{DECLARATION}."
            )
        return features.reshape(len(pixels), -1)

    def to_onnx(self) -> onnx.ModelProto:
        return onnx.load(self._path)

    def _external_files(self) -> list[Path]:
        tensors = onnx.load(self._path, load_external_data=False).graph.initializer
        names = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
        return [self._path.parent / name for name in sorted(names)]
