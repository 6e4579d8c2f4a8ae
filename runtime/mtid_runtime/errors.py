"""The errors that the toolchain raises. Each message says what was expected and the fix."""


class MtidError(Exception):
    """Base of every error raised on purpose."""


class InputError(MtidError, ValueError):
    """An argument, setting, observation, picture or clip that cannot be used."""


class NoRouteError(InputError):
    """A goal that is outside the task or too far away, or a task that no video shows."""


class CameraError(InputError):
    """A live camera that has not yet shown three sound seconds, or has a fault."""


class DamagedPictureError(InputError):
    """A picture whose data is cut off or corrupt. A stream can drop it and go on."""


class NoRunError(InputError):
    """A session whose run has not begun, has ended, or was not resumed."""


class DataError(MtidError):
    """A dataset that cannot be read."""


class CheckpointError(MtidError):
    """A checkpoint that is missing, damaged or too new."""


class BundleError(MtidError):
    """A bundle that is missing, damaged or too new."""


class BackendError(MtidError):
    """A back end that is unavailable or has failed."""


class EngineError(BackendError):
    """A TensorRT engine that cannot be built, or is missing, stale, foreign or damaged."""


class PlanningError(MtidError):
    """A plan that cannot be given: its scores are not finite, or the planner is closed."""


class TrainingError(MtidError):
    """A training run that diverged or cannot be resumed."""


class ExportError(MtidError):
    """A model that cannot be exported, or graphs that do not give PyTorch's answers."""


class EncoderError(MtidError):
    """A video encoder that cannot be found, loaded or run."""


class OutputError(MtidError):
    """A result that cannot be written. Whatever was at its path is unchanged."""


class JournalError(OutputError):
    """A journal that cannot be opened, or a change that it cannot keep, and so is refused."""


class MissingExtraError(MtidError, ImportError):
    """An optional dependency that is not installed."""


class MtidWarning(UserWarning):
    """The work goes on, but its result may not be what was meant."""
