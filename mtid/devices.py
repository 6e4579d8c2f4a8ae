"""Choose where PyTorch computes."""

import torch

from mtid_runtime.errors import InputError


def choose_device(name: str = "auto", local_rank: int = 0) -> torch.device:
    """`cpu`, `cuda`, `cuda:N`, or `auto` for CUDA where there is any."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    wanted = f"cuda:{local_rank}" if name in ("auto", "cuda") else name
    available = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if wanted not in available:
        raise InputError(f"There is no device {wanted!r}; use {', '.join(['cpu', *available])}.")
    return torch.device(wanted)
