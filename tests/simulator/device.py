"""The simulated GPU: memory, contexts, streams and captures."""

import threading
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

POISON = 0xFF  # NaN as a float, -1 as an index


class Violation(AssertionError):
    pass


@dataclass(eq=False)
class Memory:
    address: int
    data: np.ndarray
    freed: bool = False
    types: dict = field(default_factory=dict)  # dtype last written, by offset


@dataclass
class Work:
    """`prepare` runs when the work is queued or replayed, `run` when the stream is synchronised."""

    kind: str
    run: object
    uses: list
    prepare: object = lambda: None


@dataclass
class Queue:
    pending: list = field(default_factory=list)
    capture: list | None = None
    capturing_thread: int | None = None


class Device:
    def __init__(self, name, capability):
        self.name, self.capability, self.present = name, capability, True
        self.violations, self.counts, self.faults = [], Counter(), {}
        self.corruption = {}  # a factor by output name, to stand for a wrong kernel
        self.miscompiles = lambda settings: True  # which engines have it, and at how many rows
        self.cannot_build = lambda settings: False
        self.volume = Counter()  # how much was copied and computed
        self.runs = []  # each engine run's first output, its rows, and those it was tuned for
        self.memory, self.pinned, self.graphs = [], [], {}
        self.queues = {0: Queue()}
        self.alive = Counter()  # TensorRT objects and streams, by kind
        self.pushed = Counter()  # depth of each thread's context stack
        self._next_address = 0x7000_0000

    def require(self, condition, rule):
        if not condition:
            self.violations.append(rule)
            raise Violation(rule)

    def note(self, condition, rule):
        if not condition:
            self.violations.append(rule)

    def fail(self, call, after=0):
        """Make a call fail once, after `after` more of them have succeeded."""
        self.faults[call] = self.counts[call] + after + 1

    def fails(self, call):
        self.counts[call] += 1
        return self.faults.get(call) == self.counts[call]

    @property
    def current(self):
        return self.pushed[threading.get_ident()] > 0

    def enter(self, call, unsafe_in_capture=False):
        self.require(self.current, f"context: {call} with no context current in this thread")
        capturing = any(q.capturing_thread == threading.get_ident() for q in self.queues.values())
        self.require(not (unsafe_in_capture and capturing), f"capture: {call} during a capture")

    def allocate(self, size):
        memory = Memory(self._next_address, np.full(size, POISON, np.uint8))
        self._next_address += (size // 256 + 2) * 256
        self.memory.append(memory)
        return memory

    def release(self, memory):
        self.enter("free", unsafe_in_capture=True)
        self.require(not memory.freed, "lifetime: freed twice")
        self.require(not self.in_use(memory), "lifetime: memory freed while work still uses it")
        memory.freed = True

    def in_use(self, thing):
        queued = [work for queue in self.queues.values() for work in queue.pending]
        captured = [work for graph in self.graphs.values() for work in graph]
        return any(used is thing for work in queued + captured for used in work.uses)

    def locate(self, address, size):
        """The allocation that holds a span, and the span's offset in it."""
        for memory in self.memory:
            offset = address - memory.address
            if 0 <= offset < len(memory.data):
                self.require(not memory.freed, "lifetime: use of freed memory")
                self.require(offset + size <= len(memory.data), "bounds: past the end of a buffer")
                return memory, offset
        return self.require(False, "bounds: address outside any buffer")

    def queue(self, handle):
        self.require(type(handle) is int, "type: a stream handle must be an int")
        self.require(handle in self.queues, "lifetime: unknown or destroyed stream")
        return self.queues[handle]

    def submit(self, handle, work):
        queue = self.queue(handle)
        if queue.capture is not None:
            queue.capture.append(work)
        else:
            work.prepare()
            queue.pending.append(work)

    def synchronize(self, handle):
        self.enter("synchronize", unsafe_in_capture=True)
        pending = self.queue(handle).pending
        while pending:
            work = pending.pop(0)
            self.counts[work.kind] += 1
            work.run()

    def leaks(self):
        held = Counter(memory=sum(not m.freed for m in self.memory + self.pinned))
        held["graphs"], held["pushed contexts"] = len(self.graphs), self.pushed.total()
        return dict(+(held + self.alive))
