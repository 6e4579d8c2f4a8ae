"""Compile one ONNX graph with TensorRT 8.6, 10, 11 or TensorRT-RTX."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtid_export.engines.marks import keeps_fp32
from mtid_export.engines.turing import spell_out_fp32_products
from mtid_runtime.backends.tensorrt import Recipe, TensorRT
from mtid_runtime.bundle.manifest import GraphSpec
from mtid_runtime.errors import EngineError

# All that TensorRT says when a reshape has a batch size baked in; the build still succeeds.
_BAKED_BATCH_WARNING = "not self-consistent"


@dataclass(frozen=True)
class Compiler:
    trt: TensorRT
    recipe: Recipe
    workspace_bytes: int
    rtx_20: bool = False  # for those cards alone, with TensorRT-RTX

    def compile(
        self, path: Path, spec: GraphSpec, rows: int, tuned_for: tuple[int, ...], timings: bytes
    ) -> tuple[bytes, bytes]:
        """An engine for 1 to `rows` rows, and the timing cache after its build."""
        api, logger = self.trt.api, self.trt.logger
        self.trt.messages.clear()
        builder = self._check(api.Builder(logger), "make a builder")
        network = self._check(builder.create_network(self._network_flags()), "make a network")
        parser = api.OnnxParser(network, logger)  # owns the weights, so it outlives the build
        if not parser.parse_from_file(str(path)):
            self.trt.messages.extend(str(parser.get_error(i)) for i in range(parser.num_errors))
            self._check(None, f"parse {path}")
        config = self._check(builder.create_builder_config(), "make a builder configuration")
        self._configure(config, network)
        for best, most in zip(tuned_for, (*tuned_for[:-1], rows), strict=True):
            profile = self._check(builder.create_optimization_profile(), "make a profile")
            for tensor in spec.inputs:
                if tensor.dynamic:
                    profile.set_shape(tensor.name, *map(tensor.sized, (1, best, most)))
            self._check(config.add_optimization_profile(profile) >= 0, f"add a profile for {path}")
        self._check_batch_axis(path, spec, network)
        # TensorRT-RTX times nothing while it builds.
        cache = None if self.trt.portable else self._attach_cache(config, timings)
        engine = self._check(builder.build_serialized_network(network, config), f"build {path}")
        self._check_batch_axis(path, spec, network)
        timings = b"" if cache is None else self._check(cache.serialize(), "save its timings")
        return bytes(engine), bytes(timings)

    @property
    def _weakly_typed(self) -> bool:
        return not self.trt.portable and self.trt.release < (10, 0)

    def _network_flags(self) -> int:
        name = "EXPLICIT_BATCH" if self._weakly_typed else "STRONGLY_TYPED"
        flag = getattr(self.trt.api.NetworkDefinitionCreationFlag, name, None)
        return 0 if flag is None else 1 << int(flag)

    def _configure(self, config: Any, network: Any) -> None:
        api = self.trt.api
        config.set_memory_pool_limit(api.MemoryPoolType.WORKSPACE, self.workspace_bytes)
        config.clear_flag(api.BuilderFlag.TF32)  # which would give FP32 products FP16's mantissa
        config.max_aux_streams = 0
        if self.recipe.optimisation_level is not None:
            config.builder_optimization_level = self.recipe.optimisation_level
        if self.trt.portable:  # or it may allocate while it runs, which cannot be captured
            config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)
        if self.rtx_20:
            config.num_compute_capabilities = 1
            self._check(config.set_compute_capability(api.ComputeCapability.SM75, 0), "target SM75")
            spell_out_fp32_products(api, network)
        if not self._weakly_typed:
            return
        # The runtime has several contexts on one profile, which later releases allow by default.
        config.set_preview_feature(api.PreviewFeature.PROFILE_SHARING_0806, True)
        if self.recipe.precision == "fp16":
            config.set_flag(api.BuilderFlag.FP16)
            config.set_flag(api.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
            self._pin_to_fp32(network)

    def _pin_to_fp32(self, network: Any) -> None:
        """Under weak typing, the graph's casts are only hints."""
        api, pinned = self.trt.api, set[str]()
        for layer in map(network.get_layer, range(network.num_layers)):
            inputs = [t for t in map(layer.get_input, range(layer.num_inputs)) if t is not None]
            outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
            # Of a node's layers the parser names only one, which leaves out a Gemm's bias.
            follows = layer.name.startswith("(Unnamed") and any(t.name in pinned for t in inputs)
            wanted = layer.type == api.LayerType.NORMALIZATION or keeps_fp32(layer.name) or follows
            if not wanted or not inputs or any(t.dtype != api.float32 for t in inputs):
                continue
            if outputs[0].dtype == api.float32:
                layer.precision = api.float32
                layer.set_output_type(0, api.float32)
                pinned.add(outputs[0].name)

    def _attach_cache(self, config: Any, stored: bytes) -> Any:
        """The stored timing cache, or a new one if TensorRT will not have it."""
        cache = config.create_timing_cache(stored)
        if cache is None or not config.set_timing_cache(cache, False):
            cache = self._check(config.create_timing_cache(b""), "make a timing cache")
            self._check(config.set_timing_cache(cache, False), "use a timing cache")
        return cache

    def _check_batch_axis(self, path: Path, spec: GraphSpec, network: Any) -> None:
        tensors = [network.get_input(i) for i in range(network.num_inputs)]
        tensors += [network.get_output(i) for i in range(network.num_outputs)]
        dynamic = {tensor.name for tensor in spec.inputs + spec.outputs if tensor.dynamic}
        signs = [
            f"{t.name} is {t.shape}" for t in tensors if t.name in dynamic and t.shape[0] != -1
        ]
        signs += [message for message in self.trt.messages if _BAKED_BATCH_WARNING in message]
        if signs:
            raise EngineError(
                f"{path} has a batch size baked in ({signs[0]}). Its batch axis must be dynamic."
            )

    def _check(self, result: Any, action: str) -> Any:
        return self.trt.check(result, action, EngineError)
