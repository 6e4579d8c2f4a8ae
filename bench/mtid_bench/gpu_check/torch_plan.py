"""A diffusion planner's plan in PyTorch, in FP16, in a form that a CUDA graph can capture."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import torch

from mtid.models.base import DDIM_STEPS, PlannerModel
from mtid_runtime.backends.ddim import ddim_steps
from mtid_runtime.backends.tensorrt.cuda_graph import CudaGraph
from mtid_runtime.core.arrays import Floats


class TorchPlan:
    """It has a stream of its own, and inputs and an output that never move.

    PyTorch does not know of the capture, and takes a plan's intermediate memory back into that
    stream's cache. So no tensor made on the stream after `__init__` may outlive its plan.
    """

    def __init__(self, model: PlannerModel, device: str) -> None:
        schedule, problem = model.schedule(DDIM_STEPS), model.problem
        assert schedule is not None
        self._library = torch.get_device_module(device)
        self._stream = self._library.Stream()
        zeros = partial(torch.zeros, device=device, dtype=torch.float16)
        with self._library.stream(self._stream):
            self._graphs = model.to(device, torch.float16).graphs()
            self._start, self._goal = (zeros((1, problem.observation_dim)) for _ in range(2))
            shape = (1, problem.horizon, len(problem.steps))
            self._noise, self._scores = zeros(shape), zeros(shape)
            self._no_task = zeros((1, len(model.tasks)))
            self._steps = [
                (self._noise.new_tensor([time], dtype=torch.int32), self._noise.new_tensor(update))
                for time, *update in ddim_steps(schedule)
            ]

    def scores(self, start: Floats, goal: Floats, noise: Floats) -> Floats:
        return self._around(self.enqueue, start, goal, noise)

    @contextmanager
    def captured(self) -> Iterator[Callable[[Floats, Floats, Floats], Floats]]:
        """Yield a function like `scores`, which launches one graph."""
        with self._library.stream(self._stream):
            for _ in range(3):  # until libraries have their workspaces and the cache its blocks
                self.enqueue()
            self._library.synchronize()
            graph = CudaGraph(self._stream.cuda_stream, self.enqueue)
        with closing(graph):
            yield partial(self._around, graph.launch)

    @torch.no_grad()
    def enqueue(self) -> None:
        """It neither copies from the host nor waits for a value, as a capture demands."""
        classifier, condition, denoise = self._graphs.values()
        ends, x = (self._start, self._goal), self._noise
        shared = condition(*ends, classifier(*ends, self._no_task)[1])
        for step in self._steps:
            x = denoise(x, *step, *shared)
        self._scores.copy_(x)

    def _around(self, work: Callable[[], None], *query: Floats) -> Floats:
        with self._library.stream(self._stream):
            for tensor, array in zip((self._start, self._goal, self._noise), query, strict=True):
                tensor.copy_(torch.tensor(array))
            work()
            return self._scores[0].cpu().float().numpy()
