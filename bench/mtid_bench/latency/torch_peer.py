"""A plan in PyTorch: eager, compiled, or captured as a CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch

from mtid.checkpoint import load_model
from mtid.models.base import PlannerModel
from mtid_bench.latency.contenders import Entry
from mtid_bench.latency.plain_loop import Parts, Peer
from mtid_runtime.backends.tensorrt import CudaGraph
from mtid_runtime.bundle import read_manifest
from mtid_runtime.bundle.manifest import Schedule
from mtid_runtime.core.arrays import Floats


class TorchPeer(Peer):
    """It has a stream of its own, and inputs and an output that never move.

    PyTorch does not know of the capture, and takes a plan's intermediate memory back into that
    stream's cache. So no tensor made on the stream after `__init__` may outlive its plan.
    """

    def __init__(
        self, model: PlannerModel, schedule: Schedule | None, device: str, half: bool
    ) -> None:
        self.name, self.precision = "eager pytorch", "fp16" if half else "fp32"
        self.device = torch.cuda.get_device_name() if device == "cuda" else "CPU"
        self._library = torch.get_device_module(device)
        self._stream = self._library.Stream()
        problem, dtype = model.problem, torch.float16 if half else torch.float32
        zeros = partial(torch.zeros, device=device, dtype=dtype)
        with self._library.stream(self._stream):
            self.parts = {str(name): p for name, p in model.to(device, dtype).graphs().items()}
            self._start, self._goal = (zeros((1, problem.observation_dim)) for _ in range(2))
            shape = (1, problem.horizon, len(problem.steps))
            self._noise, self._scores = zeros(shape), zeros(shape)
            super().__init__(len(model.tasks), schedule)

    def place(self, array: Any) -> torch.Tensor:
        return self._noise.new_tensor(array, dtype=None if array.dtype.kind == "f" else torch.int32)

    def wait(self) -> None:
        self._library.synchronize()

    def answer(self, parts: Parts, *query: Floats) -> Floats:
        return self._around(partial(self.enqueue, parts), *query)

    @contextmanager
    def captured(self) -> Iterator[Callable[[Floats, Floats, Floats], Floats]]:
        """Yield a function like `scores`, which launches one graph."""
        enqueue = partial(self.enqueue, self.parts)
        with self._library.stream(self._stream):
            for _ in range(3):  # until libraries have their workspaces and the cache its blocks
                enqueue()
            self._library.synchronize()
            graph = CudaGraph(self._stream.cuda_stream, enqueue)
        with closing(graph):
            yield partial(self._around, graph.launch)

    @torch.no_grad()
    def enqueue(self, parts: Parts) -> None:
        """It neither copies from the host nor waits for a value, as a capture demands."""
        self._scores.copy_(self.run(parts, self._start, self._goal, self._noise))

    def _around(self, work: Callable[[], None], *query: Floats) -> Floats:
        with self._library.stream(self._stream):
            for tensor, array in zip((self._start, self._goal, self._noise), query, strict=True):
                tensor.copy_(torch.tensor(array))
            work()
            return self._scores[0].cpu().float().numpy().copy()  # in FP32 on the CPU, it is a view


def load_torch_peer(entry: Entry) -> TorchPeer:
    """On CUDA in FP16 if `entry.backend` is tensorrt and PyTorch sees a GPU; else CPU, FP32."""
    assert entry.source is not None
    torch.set_num_threads(entry.threads)
    cuda = entry.backend == "tensorrt" and torch.cuda.is_available()
    model = load_model(entry.source).requires_grad_(False)
    schedule = read_manifest(entry.bundle).untouched_schedule
    peer = TorchPeer(model, schedule, "cuda" if cuda else "cpu", cuda)
    peer.weight_bytes = entry.weight_bytes // 2 if cuda else entry.weight_bytes
    if entry.kind == "compile":
        options: dict[str, Any] = {"freezing": True}  # folds and prepacks constant weights
        peer.parts = {name: torch.compile(p, options=options) for name, p in peer.parts.items()}
        peer.name = "torch.compile"
    return peer
