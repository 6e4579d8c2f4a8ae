"""Limits on what users may ask for, checked before any work starts."""

from numbers import Integral

from mtid_runtime.errors import InputError

MIN_HORIZON = 3
MAX_HORIZON = 16
MAX_LENGTH = 64  # steps of a route
MAX_SAMPLES = 10_000
MAX_SEED = 2**63 - 1
MAX_MANIFEST_BYTES = 64 * 2**20


def check_range(name: str, value: object, low: int, high: int) -> int:
    """Return `value` if it is a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")
    return int(value)


def check_horizon(horizon: object) -> int:
    return check_range("horizon", horizon, MIN_HORIZON, MAX_HORIZON)


def check_samples(samples: object) -> int:
    return check_range("samples", samples, 1, MAX_SAMPLES)


def check_threads(threads: object) -> int:
    return check_range("threads", threads, 1, 1024)


def check_seed(seed: object) -> int:
    return check_range("seed", seed, 0, MAX_SEED)
