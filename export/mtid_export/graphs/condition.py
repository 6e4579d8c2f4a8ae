"""The `interpolation` graph: all that the denoising steps of one plan have in common.

Its one output, `condition`, joins per query: the mask of the noise; the task's and observations'
share of the first block's convolution and of its residual; and each block's attention output.
"""

import numpy as np
import torch
from torch import Tensor, nn

from mtid.models.diffusion_planner import DiffusionPlanner
from mtid.models.interpolation import Interpolation
from mtid.models.unet import BLOCKS, Block
from mtid_export.engines.marks import KEEP_FP32
from mtid_export.graph import Graph
from mtid_export.graphs.builder import Builder
from mtid_export.graphs.layers import (
    Affine,
    Rows,
    apply,
    convolve,
    encoder_layers,
    linear,
    mix,
    observations,
    single_key_attention,
)

# The U-Net level of each block. A sequence is shorter than the horizon by its level.
BLOCK_LEVELS = (0, 0, 1, 1, 2, 2, 2, 2, 2, 2, 1, 1)


def blocks_of(model: DiffusionPlanner) -> list[Block]:
    return [block for block in model.denoiser.unet.blocks if isinstance(block, Block)]


def condition_sizes(model: DiffusionPlanner) -> list[int]:
    """The length of each part of `condition`."""
    horizon, blocks = model.problem.horizon, blocks_of(model)
    entry = horizon * blocks[0].first.conv.out_channels
    contexts = [
        (horizon - level) * block.first.conv.out_channels
        for block, level in zip(blocks, BLOCK_LEVELS, strict=True)
        if block.cross is not None
    ]
    return [len(model.problem.steps), entry, entry, *contexts]


def taps_of(conv: nn.Conv1d, columns: Tensor | slice = slice(None)) -> dict[int, Tensor]:
    """Each tap's matrix (inputs, outputs), by the offset that it reads, for some input columns."""
    padding = int(conv.padding[0])
    return {k - padding: conv.weight[:, columns, k].T for k in range(conv.kernel_size[0])}


def bias_of(conv: nn.Conv1d | nn.ConvTranspose1d) -> Tensor:
    assert conv.bias is not None
    return conv.bias


def residual_of(block: Block) -> Affine:
    if block.residual is not None:
        return Affine(block.residual.weight[:, :, 0].T, bias_of(block.residual))
    width = block.first.conv.out_channels
    return Affine(torch.eye(width), torch.zeros(width))


def condition_graph(model: DiffusionPlanner) -> Graph:
    interpolation, horizon = model.denoiser.interpolation, model.problem.horizon
    g = Builder("conditioning" if interpolation is None else "interpolation")
    ends = observations(g, model)
    task = g.input("task", "batch", len(model.tasks))
    with g.scope(KEEP_FP32):
        parts = [g.op("MatMul", task, model.noise_mask())]
    parts += [g.reshape(x.name, horizon * x.width) for x in _fixed_columns(g, model, task, ends)]
    if interpolation is not None:
        features = g.reshape(_interpolate(g, interpolation, ends).name, BLOCKS * ends.width)
        each = g.split(features, [ends.width] * BLOCKS)
        for block, level, feature in zip(blocks_of(model), BLOCK_LEVELS, each, strict=True):
            assert block.cross is not None
            folded = Affine.of(block.cross.project).then(
                single_key_attention(block.cross.attention)
            )
            parts += [linear(g, Rows(feature, 1, ends.width), folded).name] * (horizon - level)
    g.output("condition", g.op("Concat", *parts, axis=1), "batch", sum(condition_sizes(model)))
    return g.finish()


@torch.no_grad()
def reference_condition(model: DiffusionPlanner, start: Tensor, goal: Tensor) -> Tensor:
    """`condition` as the untouched modules compute it, for the self-test."""
    start, goal = model.scaler(start), model.scaler(goal)
    task, blocks = model.classifier(start, goal).argmax(dim=1), blocks_of(model)
    no_steps = start.new_zeros(len(start), model.problem.horizon, len(model.problem.steps))
    x = model.denoiser.project(no_steps, task, start, goal).transpose(1, 2)
    entries = [blocks[0].first.conv(x), x if blocks[0].residual is None else blocks[0].residual(x)]
    parts = [model.noise_mask()[task], *(entry.transpose(1, 2) for entry in entries)]
    features = model.denoiser.interpolate(start, goal)
    for j, (block, level) in enumerate(zip(blocks, BLOCK_LEVELS, strict=True)):
        if block.cross is not None and features is not None:
            memory = block.cross.project(features[:, j, None])
            any_query = torch.ones_like(memory).expand(-1, model.problem.horizon - level, -1)
            parts.append(block.cross.attention(any_query, memory, memory)[0])
    return torch.cat([part.flatten(1) for part in parts], dim=1)


def _fixed_columns(g: Builder, model: DiffusionPlanner, task: str, ends: Rows) -> list[Rows]:
    """The first block's two convolutions of Eq. 2's matrix with its step columns at zero."""
    horizon, tasks, block = model.problem.horizon, len(model.tasks), blocks_of(model)[0]
    every_task = mix(g, Rows(task, 1, tasks), np.ones((horizon, 1)))
    at_ends = mix(g, ends, np.eye(horizon)[:, [0, -1]])
    fixed = Rows(g.op("Concat", every_task.name, at_ends.name, axis=1), horizon, tasks + ends.width)
    columns = torch.arange(block.first.conv.in_channels)
    columns = torch.cat([columns[:tasks], columns[-ends.width :]])
    conv, residual = block.first.conv, residual_of(block)
    return [
        convolve(g, fixed, taps_of(conv, columns), bias_of(conv), horizon),
        linear(g, fixed, Affine(residual.weight[columns], residual.bias)),
    ]


def _interpolate(g: Builder, module: Interpolation, x: Rows) -> Rows:
    for layer in module.encoder:
        if isinstance(layer, nn.Linear):
            x = linear(g, x, layer)
        elif isinstance(layer, nn.ReLU):
            x = apply(g, "Relu", x)
    start, goal = g.split(g.reshape(x.name, 2, x.width), [1, 1])
    phi = module.blend()
    blended = g.op("Add", g.op("Mul", start, 1 - phi), g.op("Mul", goal, phi))
    blends = Rows(g.reshape(blended, x.width), BLOCKS, x.width)
    if not module.layers:
        return blends
    refined = encoder_layers(g, blends, module.layers, alone=module.config.attention == "self")
    return apply(g, "Add", blends, refined)
