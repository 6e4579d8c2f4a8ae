"""`cuda.bindings.driver`: stream capture. Every call returns a tuple that starts with a status."""

import itertools
import threading
from enum import IntEnum
from types import ModuleType


class CUresult(IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_LAUNCH_FAILED = 719
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901


class CUstreamCaptureMode(IntEnum):
    CU_STREAM_CAPTURE_MODE_GLOBAL = 0
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1
    CU_STREAM_CAPTURE_MODE_RELAXED = 2


class CUstream(int):
    pass


def make_bindings(device):
    bindings, handles, ok = ModuleType("cuda.bindings.driver"), itertools.count(1), CUresult(0)

    def cuStreamBeginCapture(hStream, mode):
        device.enter("cuStreamBeginCapture", unsafe_in_capture=True)
        device.require(isinstance(mode, CUstreamCaptureMode), "type: not a capture mode")
        device.require(hStream != 0, "capture: on the default stream")
        if device.fails("cuStreamBeginCapture"):
            return (CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,)
        queue = device.queue(int(hStream))
        queue.capture, queue.capturing_thread = [], threading.get_ident()
        return (ok,)

    def cuStreamEndCapture(hStream):
        device.enter("cuStreamEndCapture")
        queue = device.queue(int(hStream))
        device.require(queue.capturing_thread == threading.get_ident(), "capture: not begun here")
        captured, queue.capture, queue.capturing_thread = queue.capture, None, None
        if device.fails("cuStreamEndCapture"):
            return CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None
        if device.fails("faithful capture"):
            captured = [work for index, work in enumerate(captured) if index != 5]
        device.graphs[graph := ("graph", next(handles))] = captured
        return ok, graph

    def cuGraphInstantiate(hGraph, flags):
        device.enter("cuGraphInstantiate")
        if device.fails("cuGraphInstantiate"):
            return CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        device.graphs[executable := ("executable", next(handles))] = works(hGraph, "graph")
        return ok, executable

    def cuGraphLaunch(hGraphExec, hStream):
        device.enter("cuGraphLaunch")
        if device.fails("cuGraphLaunch"):
            return (CUresult.CUDA_ERROR_LAUNCH_FAILED,)
        for work in works(hGraphExec, "executable"):
            device.submit(int(hStream), work)
        return (ok,)

    def cuGraphDestroy(hGraph):
        works(hGraph, "graph")
        del device.graphs[hGraph]
        return (ok,)

    def cuGraphExecDestroy(hGraphExec):
        device.enter("cuGraphExecDestroy")
        works(hGraphExec, "executable")
        del device.graphs[hGraphExec]
        return (ok,)

    def works(handle, kind):
        device.require(handle in device.graphs, f"lifetime: unknown or destroyed {kind}")
        device.require(handle[0] == kind, f"type: expected a {kind}")
        return device.graphs[handle]

    calls = (cuStreamBeginCapture, cuStreamEndCapture, cuGraphInstantiate, cuGraphLaunch)
    for public in (
        CUresult,
        CUstream,
        CUstreamCaptureMode,
        cuGraphDestroy,
        cuGraphExecDestroy,
        *calls,
    ):
        setattr(bindings, public.__name__, public)
    return bindings
