"""Lay a task graph out in layers, so that every line leads down and none crosses a box.

It follows Sugiyama's plan: layers, a waypoint wherever a line passes through one, and sweeps that
move each box and waypoint towards its neighbours. The lines from one step share their waypoints.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, combinations, pairwise
from statistics import fmean

from rich.console import Console
from rich.text import Text

from mtid.tasks.listing import ListedNeed, ListedStep, ListedTask

BOX_WIDTH, LINE_HEIGHT, PADDING = 190, 15, 6  # pixels, for text of 12
_LINE_CELLS, _MAX_LINES = 27, 8
_BOXES_ACROSS = 5
_GAP_ACROSS, _GAP_DOWN = 14, 26
_SLOPE = 0.12  # lines that run far sideways get more room, so that they stay apart
_SWEEPS = 12


@dataclass(eq=False)
class Node:
    """A step's box or, without a step, a waypoint. `x` is its middle, and `y` its top."""

    layer: int
    step: ListedStep | None = None
    lines: list[str] = field(default_factory=list)
    above: list["Node"] = field(default_factory=list)
    below: list["Node"] = field(default_factory=list)
    x: float = 0
    y: float = 0
    height: float = 0

    @property
    def width(self) -> int:
        return BOX_WIDTH if self.step else 0


@dataclass(frozen=True)
class Line:
    start: Node
    end: Node
    need: ListedNeed | None  # where it ends at a box


@dataclass(frozen=True)
class Drawing:
    width: float
    height: float
    nodes: list[Node]
    lines: list[Line]


def lay_out(task: ListedTask) -> Drawing:
    layers, lines = _layers(task)
    _arrange(layers)
    nodes = [node for layer in layers for node in layer]
    left = min((node.x - node.width / 2 for node in nodes), default=0) - PADDING
    top = float(PADDING)
    for layer in layers:
        height = LINE_HEIGHT * max(len(node.lines) for node in layer) + 2 * PADDING
        for node in layer:
            node.x, node.y, node.height = node.x - left, top, height
        sideways = (abs(end.x - left - node.x) for node in layer for end in node.below)
        top += height + _GAP_DOWN + round(_SLOPE * max(sideways, default=0))
    width = max((node.x + node.width / 2 for node in nodes), default=0) + PADDING
    return Drawing(width, top - _GAP_DOWN + PADDING, nodes, lines)


def _layers(task: ListedTask) -> tuple[list[list[Node]], list[Line]]:
    layers, lines, console = defaultdict[int, list[Node]](list), [], Console()
    trunks: dict[str, list[Node]] = {}  # a step's box, and the waypoints under it

    def join(start: Node, end: Node, need: ListedNeed | None = None) -> None:
        start.below.append(end)
        end.above.append(start)
        lines.append(Line(start, end, need))

    for step in task.steps:
        depth = max((trunks[need.step][0].layer + 1 for need in step.needs), default=0)
        while sum(node.step is not None for node in layers[depth]) == _BOXES_ACROSS:
            depth += 1
        label = Text(f"{step.times}× {step.step}" if step.times > 1 else step.step)
        wrapped = [line.plain.strip() for line in label.wrap(console, _LINE_CELLS)]
        if wrapped[_MAX_LINES:]:
            wrapped[_MAX_LINES - 1 :] = ["…"]
        layers[depth].append(box := Node(depth, step, wrapped))
        for need in step.needs:
            trunk = trunks[need.step]
            for layer in range(trunk[-1].layer + 1, depth):
                layers[layer].append(waypoint := Node(layer))
                join(trunk[-1], waypoint)
                trunk.append(waypoint)
            join(trunk[depth - 1 - trunk[0].layer], box, need)
        trunks[step.step] = [box]
    return [layers[depth] for depth in range(len(layers))], lines


def _arrange(layers: list[list[Node]]) -> None:
    """Sweep down and up in turn, and keep the places at which the fewest lines cross."""
    tries = []
    for sweep in range(_SWEEPS):
        for layer in layers[:: -1 if sweep % 2 else 1]:
            wishes = {}
            for node in layer:
                near = node.below if sweep % 2 else node.above
                wishes[node] = fmean(other.x for other in near) if near else node.x
            layer.sort(key=wishes.__getitem__)
            _place(layer, [wishes[node] for node in layer])
        tries.append((_untidiness(layers), {node: node.x for layer in layers for node in layer}))
    for node, x in min(tries, key=lambda one: one[0])[1].items():
        node.x = x


def _place(layer: list[Node], wishes: list[float]) -> None:
    """As near to their wishes as they can be without overlap: neighbours that collide pool."""
    gaps = ((a.width + b.width) / 2 + _GAP_ACROSS for a, b in pairwise(layer))
    offsets, pools = list(accumulate(gaps, initial=0.0)), list[list[float]]()
    for wish, offset in zip(wishes, offsets, strict=True):
        pools.append([wish - offset])
        while pools[1:] and fmean(pools[-2]) > fmean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    shifts = [shift for pool in pools for shift in [fmean(pool)] * len(pool)]
    for node, shift, offset in zip(layer, shifts, offsets, strict=True):
        node.x = shift + offset


def _untidiness(layers: list[list[Node]]) -> tuple[int, float]:
    """How many lines cross, and how far they run sideways."""
    spans = [[(node.x, end.x) for node in layer for end in node.below] for layer in layers]
    crossings = sum(
        (a - c) * (b - d) < 0 for own in spans for (a, b), (c, d) in combinations(own, 2)
    )
    return crossings, sum(abs(a - b) for own in spans for a, b in own)
