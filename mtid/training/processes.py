"""This process's place in a `torchrun` job, which is a job of one without it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from mtid.devices import choose_device


@dataclass(frozen=True)
class Process:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes files."""
        return self.rank == 0

    def replicate(self, module: nn.Module) -> nn.Module:
        return module if self.world_size == 1 else DistributedDataParallel(module)

    def mean(self, value: Tensor) -> float:
        value = value.detach().to(self.device, torch.float32, copy=True)
        if self.world_size > 1:
            distributed.all_reduce(value)
        return value.item() / self.world_size


def is_lead_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


@contextmanager
def join_job(device_name: str) -> Iterator[Process]:
    device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Process(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Process(device, distributed.get_rank(), distributed.get_world_size())
        distributed.barrier()
    finally:
        distributed.destroy_process_group()
