"""Check what a caller passes as observations and noise, before anything runs."""

import warnings
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.core.arrays import Array, Flags, Floats, map_npy
from mtid_runtime.errors import InputError, MtidWarning

OBSERVATION_SECONDS = 3
SCALE_TOLERANCE = 5.0

_PICTURE_ADVICE = " A picture becomes an observation through planner.vision.picture."


def as_observation(values: ArrayLike, width: int, name: str) -> Floats:
    """One observation as (O,), from O values or three rows, behind any leading axes of one."""
    array = _numbers(values, name, _PICTURE_ADVICE)
    if not _is_observation(array.shape, width):
        advice = _PICTURE_ADVICE if array.ndim == 3 and array.shape[2] in (3, 4) else ""
        raise InputError(f"{name} has shape {array.shape}; expected {_forms(width)}.{advice}")
    return _finite(array, name).reshape(width)


def as_row(values: ArrayLike, width: int, name: str) -> Floats:
    """One second of features as (width,), behind any leading axes of one."""
    array = _numbers(values, name)
    if array.shape[-1:] != (width,) or array.size != width:
        raise InputError(f"{name} has shape {array.shape}; expected one second's {width} values.")
    return _finite(array, name).reshape(width)


def as_observations(values: ArrayLike, width: int, name: str) -> Floats:
    """Any number of observations as (queries, O)."""
    if isinstance(values, list | tuple):
        rows = [as_observation(value, width, f"{name}[{i}]") for i, value in enumerate(values)]
        return np.array(rows, np.float32).reshape(-1, width)
    array = _numbers(values, name)
    if not _is_observation(array.shape[1:], width):
        raise InputError(
            f"{name} has shape {array.shape}; expected one observation per query along the "
            f"first axis, each {_forms(width)}."
        )
    return _finite(array, name).reshape(-1, width)


def as_rows(values: ArrayLike, width: int) -> Floats:
    array = _numbers(values, "rows")
    if array.shape[1:] != (width,) or not len(array):
        raise InputError(f"rows has shape {array.shape}; expected {width} values for each second.")
    return _finite(array, "rows")


def as_queries(starts: ArrayLike, goals: ArrayLike, width: int) -> tuple[Floats, Floats]:
    start, goal = as_observations(starts, width, "starts"), as_observations(goals, width, "goals")
    if len(start) != len(goal):
        raise InputError(f"Got {len(start)} starts and {len(goal)} goals; give one goal per start.")
    return start, goal


def as_noise(values: ArrayLike, queries: int, samples: int, horizon: int, steps: int) -> Floats:
    """Noise as (queries, samples, T, A), with a first axis of one if the queries share it."""
    array = _numbers(values, "noise")
    one = (horizon, steps)
    shared, own = (samples, *one), (queries, samples, *one)
    forms = [one, (queries, *one), shared, own] if samples == 1 else [shared, own]
    if array.shape not in forms:
        raise InputError(f"noise has shape {array.shape}; expected {forms[0]} or {forms[1]}.")
    return _finite(array, "noise").reshape(-1, *shared)


def read_observation(path: Path, width: int) -> Floats:
    try:
        array = map_npy(path)
    except ValueError as error:
        raise InputError(f"{path} {error}. Expected {_forms(width)}, from numpy.save.") from None
    return as_observation(array, width, str(path))


def off_scale(observations: Floats, training_rms: float | None) -> Flags:
    """For each of (queries, O), whether its size is far from that of the training features."""
    if not training_rms:
        return np.zeros(len(observations), bool)
    ratios = _rms(observations) / training_rms
    return (ratios < 1 / SCALE_TOLERANCE) | (ratios > SCALE_TOLERANCE)


def warn_if_off_scale(observations: Floats, training_rms: float | None, name: str) -> None:
    """Name the likely cause of an unfamiliar answer."""
    if training_rms and len(odd := observations[off_scale(observations, training_rms)]):
        warnings.warn(
            f"The scale of {name} is far from the training scale: "
            f"{_rms(odd).max() / training_rms:.2g} times its root mean square of "
            f"{training_rms:.3g}. Use the encoder and preprocessing that made the training "
            "features.",
            MtidWarning,
            stacklevel=4,
        )


def _rms(observations: Floats) -> Floats:
    squares = np.einsum("ij,ij->i", observations, observations, dtype=np.float64)
    return np.asarray(np.sqrt(squares / observations.shape[1]))


def _is_observation(shape: tuple[int, ...], width: int) -> bool:
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return shape in ((width,), (OBSERVATION_SECONDS, width / OBSERVATION_SECONDS))


def _forms(width: int) -> str:
    return f"{width} values, or {OBSERVATION_SECONDS} rows of {width // OBSERVATION_SECONDS}"


def _numbers(values: ArrayLike, name: str, path_advice: str = "") -> Array:
    if isinstance(values, str | Path):
        named = ", and only `route` takes the name of a step" if name.startswith("goal") else ""
        raise InputError(
            f"{name} must be real numbers, not a path{named}. Read a .npy file with numpy.load."
            f"{path_advice}"
        )
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "fiu":
        raise InputError(f"{name} must be an array of real numbers, not of {array.dtype}.")
    return array


def _finite(array: Array, name: str) -> Floats:
    if array.dtype != np.float32:
        with np.errstate(over="ignore"):
            array = array.astype(np.float32)
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity; every value must be finite in float32.")
    return np.ascontiguousarray(array)
