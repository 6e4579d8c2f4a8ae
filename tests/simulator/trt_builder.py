"""TensorRT's builder. An engine is the ONNX file itself, behind a line of build settings."""

import json
import weakref

import onnx


def builder_classes(device, trt, major):
    class OnnxParser:
        num_errors = property(lambda self: len(self._errors))

        def __init__(self, network, logger):
            self._network, self._errors = network, []

        def get_error(self, index):
            return self._errors[index]

        def parse_from_file(self, model):
            device.require(type(model) is str, "type: a path must be a str")
            loaded, network = onnx.load(model), self._network
            if major == 8 and "EXPLICIT_BATCH" not in network._flags:
                self._errors.append("this version of the parser needs an explicit batch")
            if major == 8 and loaded.opset_import[0].version > 17:
                self._errors.append("opset not supported")
            if device.fails("parse_from_file"):
                self._errors.append("simulated parse error")
            network._fill(onnx.shape_inference.infer_shapes(loaded, data_prop=True).graph)
            network._model, network._parser = loaded.SerializeToString(), weakref.ref(self)
            return not self._errors

    class IOptimizationProfile:
        def __init__(self):
            self._shapes = {}

        def set_shape(self, input, min, opt, max):
            if not all(a <= b <= c for a, b, c in zip(min, opt, max, strict=True)):
                raise ValueError("inconsistent profile")
            self._shapes[input] = [min, opt, max]

    class ITimingCache:
        def __init__(self, content):
            self._content = content

        def serialize(self):
            return memoryview(self._content)

    class IBuilderConfig:
        __slots__ = ("_cache", "_flags", "_profiles", "_sharing", "_workspace")
        __slots__ += ("builder_optimization_level", "max_aux_streams")
        __slots__ += ("_targets",) + ("num_compute_capabilities",) * device.rtx

        def __init__(self):
            self._flags, self._profiles, self._sharing = {"TF32"}, [], major > 8
            self.builder_optimization_level, self._targets = 3, []
            self._workspace, self._cache = None, lambda: ITimingCache(b"")

        def set_flag(self, flag):
            self._flags.add(flag.name)

        def clear_flag(self, flag):
            self._flags.discard(flag.name)

        if device.rtx:

            def set_compute_capability(self, compute_capability, index):
                self._targets.append(compute_capability.name)
                return index < getattr(self, "num_compute_capabilities", 0)

        def set_preview_feature(self, feature, enable):
            self._sharing = enable

        def set_memory_pool_limit(self, pool, pool_size):
            self._workspace = pool_size

        def add_optimization_profile(self, profile):
            self._profiles.append(profile._shapes)
            return len(self._profiles) - 1

        def create_timing_cache(self, serialized_timing_cache):
            whole = not serialized_timing_cache.replace(b"timed;", b"")
            return ITimingCache(serialized_timing_cache) if whole else None

        def set_timing_cache(self, cache, ignore_mismatch):
            self._cache = weakref.ref(cache)
            return True

    class Builder:
        def __init__(self, logger):
            if not device.rtx:
                device.enter("Builder")
            self._logger = weakref.ref(logger)

        def create_network(self, flags=0):
            return trt.INetworkDefinition(flags)

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        def build_serialized_network(self, network, config):
            if not device.rtx:
                device.enter("build_serialized_network")
            device.require(
                network._parser(), "lifetime: the parser, which owns the weights, is gone"
            )
            device.require(config._cache(), "lifetime: the timing cache is gone")
            strong = major >= 11 or "STRONGLY_TYPED" in network._flags
            profiles, turing = config._profiles or [{}], config._targets == ["SM75"]
            recipe = {
                "outputs": [tensor.name for tensor in network._outputs],
                "half": network._half,
                "level": config.builder_optimization_level,
            }
            weak_flags = config._flags & {"FP16", "OBEY_PRECISION_CONSTRAINTS"}
            problems = {
                "simulated build failure": device.cannot_build(recipe),
                "precision flags on a strongly typed network": strong and weak_flags,
                "FP16 is not configured": network._half
                and not strong
                and "FP16" not in config._flags,
                "no profile": any(
                    -1 in t.shape and t.name not in profile
                    for t in network._inputs
                    for profile in profiles
                ),
                "FP32 GEMM is not supported": turing and network._reads_an_fp32_product(),
            }
            for problem in filter(problems.get, problems):
                self._logger().log(trt.ILogger.Severity.ERROR, problem)
                return None
            config._cache()._content += b"timed;"
            norms = [one for one in network._layers if one.type == trt.LayerType.NORMALIZATION]
            obeyed = "OBEY_PRECISION_CONSTRAINTS" in config._flags and all(
                getattr(layer, "precision", None) == layer._typed.get(0) == trt.float32
                for layer in norms
            )
            declared = all(layer.get_input(0).dtype == trt.float32 for layer in norms)
            binding = strong or obeyed or "FP16" not in config._flags
            settings = recipe | {
                "platform": [trt.__version__, "SM75" * turing if device.rtx else device.name],
                "profiles": profiles,
                "sharing": config._sharing,
                "workspace": config._workspace,
                "flags": sorted(config._flags | network._flags),
                "fp32_statistics": declared and binding,
            }
            return memoryview(json.dumps(settings).encode() + b"\n" + network._model)

    return Builder, IBuilderConfig, IOptimizationProfile, ITimingCache, OnnxParser
