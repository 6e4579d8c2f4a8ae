"""The noise that sampling starts from."""

import numpy as np

from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.limits import check_samples, check_seed


def seeded_noise(seed: int, samples: int, horizon: int, steps: int) -> Floats:
    """Unmasked Gaussian noise, (samples, T, A). Sample i depends on the seed and on i alone."""
    # RandomState's stream is frozen across NumPy releases; Generator's is not.
    stream = np.random.RandomState(divmod(check_seed(seed), 2**32))
    noise = np.empty((check_samples(samples), horizon, steps), np.float32)
    for sample in noise:
        sample[:] = stream.standard_normal(sample.shape)
    return noise
