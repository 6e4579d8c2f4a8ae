"""The `classifier` graph: task logits, and the task to plan for."""

import numpy as np

from mtid.models.classifier import MlpClassifier
from mtid.models.diffusion_planner import DiffusionPlanner
from mtid_export.engines.marks import KEEP_FP32
from mtid_export.graph import Graph
from mtid_export.graphs.builder import Builder
from mtid_export.graphs.layers import (
    Rows,
    apply,
    encoder_layers,
    feed_forward,
    layer_norm,
    linear,
    mix,
    observations,
)

_MEAN_OF_TWO = np.full((1, 2), 0.5)


def classifier_graph(model: DiffusionPlanner) -> Graph:
    """`given_task` is one-hot, or zeros to take the predicted task. `task` is one-hot."""
    g, count = Builder("classifier"), len(model.tasks)
    features = _features(g, model)
    given = g.input("given_task", "batch", count)
    with g.scope(KEEP_FP32):
        logits = linear(g, features, model.classifier.output).name
        predicted = g.op("Gather", np.eye(count), g.op("ArgMax", logits, axis=1, keepdims=0))
        not_given = g.op("Sub", 1.0, g.op("ReduceMax", given, axes=[1]))
        task = g.op("Add", given, g.op("Mul", predicted, not_given))
    g.output("task_logits", logits, "batch", count)
    g.output("task", task, "batch", count)
    return g.finish()


def _features(g: Builder, model: DiffusionPlanner) -> Rows:
    net = model.classifier
    x = linear(g, observations(g, model), net.embedding)
    if isinstance(net, MlpClassifier):
        x = apply(g, "Relu", feed_forward(g, x, net.hidden, net.narrow))
        return mix(g, x, _MEAN_OF_TWO)
    x = encoder_layers(g, apply(g, "Relu", x), net.layers)
    x = layer_norm(g, mix(g, x, _MEAN_OF_TWO), net.norm)
    return apply(g, "Relu", feed_forward(g, x, net.hidden, net.narrow))
