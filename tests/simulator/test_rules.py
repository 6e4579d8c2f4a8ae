"""The simulator catches a planted violation of each rule."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper

from mtid_runtime.backends.tensorrt.library import TensorRT
from tests.simulator import Violation, install


class Rig:
    """One engine, y = −x for 1 to 4 rows of 64, driven correctly until a test does otherwise."""

    def __init__(self, device, path):
        self.device, self.cuda, self.bindings, trt = (
            device,
            device.driver,
            device.bindings,
            device.trt,
        )
        values = [[helper.make_tensor_value_info(name, 1, ["batch", 64])] for name in "xy"]
        graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "negate", *values)
        onnx.save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
            path,
        )
        self.cuda.Context().push()
        self.library = TensorRT(trt, "TensorRT")
        builder = trt.Builder(self.library.logger)
        network, config = builder.create_network(), builder.create_builder_config()
        parser, profile = trt.OnnxParser(network, None), builder.create_optimization_profile()
        parser.parse_from_file(str(path))
        profile.set_shape("x", (1, 64), (1, 64), (4, 64))
        config.add_optimization_profile(profile)
        self.runtime = trt.Runtime(self.library.logger)
        self.engine = self.runtime.deserialize_cuda_engine(
            builder.build_serialized_network(network, config)
        )
        self.context, self.stream = self.engine.create_execution_context(), self.cuda.Stream()
        self.x, self.y = self.cuda.mem_alloc(512), self.cuda.mem_alloc(512)
        self.host_x, self.host_y = (self.cuda.pagelocked_empty((2, 64), np.float32) for _ in "xy")
        self.host_x[:] = 1
        self.context.set_input_shape("x", (2, 64))
        self.context.set_tensor_address("x", int(self.x))
        self.context.set_tensor_address("y", int(self.y))

    def enqueue(self):
        self.cuda.memcpy_htod_async(self.x, self.host_x, self.stream)
        self.context.execute_async_v3(self.stream.handle)
        self.cuda.memcpy_dtoh_async(self.host_y, self.y, self.stream)

    def run(self):
        self.enqueue()
        self.stream.synchronize()

    def begin(self, handle=None):
        mode = self.bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self.bindings.cuStreamBeginCapture(self.stream.handle if handle is None else handle, mode)

    def capture(self):
        self.run()
        self.begin()
        self.enqueue()
        _, graph = self.bindings.cuStreamEndCapture(self.stream.handle)
        return self.bindings.cuGraphInstantiate(graph, 0)[1]

    def launch(self, graph):
        self.bindings.cuGraphLaunch(graph, self.stream.handle)

    def reshape(self, rows):
        return self.context.set_input_shape("x", (rows, 64))

    def without_scratch(self):
        self.context._own_scratch = False

    def elsewhere(self, *calls):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(lambda: [call() for call in calls]).result()


@pytest.fixture
def rig(monkeypatch, tmp_path):
    return Rig(install(monkeypatch.setitem, "10.3.0"), tmp_path / "negate.onnx")


PLANTED = {
    "bounds: past the end": lambda r: (r.reshape(3), r.run()),
    "bounds: address outside": lambda r: (r.context.set_tensor_address("y", 256), r.run()),
    "bounds: an output overlaps": lambda r: (r.context.set_tensor_address("y", int(r.x)), r.run()),
    "bounds: the context has no scratch": lambda r: (r.without_scratch(), r.run()),
    "bounds: too little scratch": lambda r: r.context.set_device_memory(int(r.x), 512),
    "alignment": lambda r: r.context.set_tensor_address("x", int(r.x) + 128),
    "type: an address": lambda r: r.context.set_tensor_address("x", r.x),
    "type: a stream handle": lambda r: r.context.execute_async_v3(r.stream),
    "type: x was written as int32": lambda r: (setattr(r, "host_x", r.host_x.view("i4")), r.run()),
    "context: memcpy_htod_async": lambda r: r.elsewhere(r.run),
    "thread": lambda r: (r.enqueue(), r.elsewhere(r.cuda.Context().push, r.enqueue)),
    "stream order: host buffer": lambda r: (r.enqueue(), r.host_x.fill(2), r.stream.synchronize()),
    "stream order: an asynchronous": lambda r: r.cuda.memcpy_htod_async(r.x, np.ones(4), r.stream),
    "capture: on the default stream": lambda r: r.begin(0),
    "capture: no finished run": lambda r: (r.begin(), r.enqueue()),
    "capture: no finished run at these": lambda r: (r.run(), r.reshape(1), r.begin(), r.enqueue()),
    "capture: synchronize": lambda r: (r.begin(), r.stream.synchronize()),
    "capture: mem_alloc": lambda r: (r.begin(), r.cuda.mem_alloc(4)),
    "capture: shapes changed": lambda r: (graph := r.capture(), r.reshape(1), r.launch(graph)),
    "lifetime: memory freed while": lambda r: (r.enqueue(), r.y.free()),
    "lifetime: use of freed": lambda r: (r.y.free(), r.run()),
    "lifetime: the engine or runtime": lambda r: (delattr(r, "runtime"), r.run()),
}


@pytest.mark.parametrize("rule", PLANTED)
def test_a_planted_violation_is_caught(rig, rule):
    with pytest.raises(Violation, match=rule):
        PLANTED[rule](rig)


@pytest.mark.parametrize(
    ("plant", "rule"),
    [
        (lambda r: delattr(r, "engine"), "lifetime: ICudaEngine out of order"),
        (
            lambda r: (r.capture(), delattr(r, "context")),
            "lifetime: context destroyed while in use",
        ),
        (lambda r: (r.enqueue(), delattr(r, "stream")), "lifetime: stream destroyed"),
        (lambda r: (r.cuda.Context.pop(), delattr(r, "context")), "context: IExecutionContext"),
    ],
)
def test_a_wrong_release_is_recorded(rig, plant, rule):
    plant(rig)
    assert rig.device.violations[0].startswith(rule)


def test_a_shape_outside_the_profile_is_refused_through_the_logger(rig):
    assert rig.reshape(5) is False
    assert "outside the profile" in rig.library.messages[-1]


def test_data_arrives_only_with_the_synchronisation(rig):
    rig.enqueue()
    assert np.isnan(rig.host_y).all()
    rig.stream.synchronize()
    assert (rig.host_y == -1).all()
    assert rig.device.violations == []
    assert rig.device.leaks()["memory"] == 4
    assert rig.device.pushed[threading.get_ident()] == 1


def test_a_captured_graph_keeps_its_addresses(rig):
    graph = rig.capture()
    rig.context.set_tensor_address("y", int(rig.cuda.mem_alloc(512)))
    rig.host_x[:] = 3
    rig.launch(graph)
    rig.stream.synchronize()
    assert (rig.host_y == -3).all()
