"""The keywords of Torch-TensorRT and AITune, as kiln's options. Each works, or says what to write instead."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from kiln._options import Options, canonical
from kiln.errors import UsageError

logger = logging.getLogger("kiln")

RENAMED = {
    "build_route": "route",
    "tune_build_routes": "routes",
    "tune_build_route_file": "routes_file",
    "tuning_search": "search",
    "tuning_timeout_s": "time_limit",
    "tuning_cache_file": "cache",
    "tuning_continue": "continue",
    "tuning_dry_run": "dry_run",
    "accuracy_atol": "atol",
    "accuracy_rtol": "rtol",
    "optimization_level": "effort",
    "timing_cache_path": "timing_cache",
    "truncate_long_and_double": "truncate_double",
    "use_cuda_graphs": "use_cuda_graph",
    "autocast_excluded_nodes": "nodes_to_exclude",
    "autocast_max_output_threshold": "data_max",
    "autocast_max_depth_of_reduction": "max_depth_of_reduction",
    "autocast_calibration_dataloader": "data",
}
# They choose among TensorRT's own ways of working, and change no result.
WITHOUT_EFFECT = """
    assume_dynamic_shape_support attn_bias_is_causal cache_built_engines compatibility_level cpu_memory_budget
    custom_engine_cache disabled_constant_fold_exclusions dla_global_dram_size dla_local_dram_size dla_sram_size
    dynamically_allocate_resources enable_experimental_decompositions enable_resource_partitioning engine_cache_dir
    engine_cache_size engine_capability fallback_data_dependent_ops hardware_compatible l2_limit_for_tiling
    lazy_engine_init max_aux_streams num_avg_timing_iters offload_module_to_cpu opset_version
    pass_through_build_failures reuse_cached_engines sparse_weights tiling_optimization_level use_complex_decomposition
    use_dynamo use_fast_partitioner use_fp32_acc use_python_runtime version_compatible workspace_size
""".split()
TO_FOLLOW_WEIGHTS = 'compile again after the weights change, or use torch.compile(backend="kiln"), which follows them'
# What to do instead, if they are turned on.
REFUSED = {
    "autocast_excluded_ops": 'give ONNX\'s names as op_types_to_exclude, such as ["Softmax"]',
    "dryrun": "compile, and read the module's report",
    "enable_cross_compile_for_windows": "compile for Linux",
    "enable_weight_streaming": "lower the precision until the weights fit the GPU",
    "make_refittable": TO_FOLLOW_WEIGHTS,
    "profiles": "give each input's range as a kiln.Input",
    "reference": "save the module as ONNX, and give both to kiln.build",
    "refit": TO_FOLLOW_WEIGHTS,
    "refit_identical_engine_weights": TO_FOLLOW_WEIGHTS,
    "strip_engine_weights": TO_FOLLOW_WEIGHTS,
    "torch_executed_modules": "list their operators in torch_executed_ops, or compile the other submodules one by one",
    "use_distributed_mode_trace": "compile one module for each GPU",
}
# By the last word of PyTorch's or Torch-TensorRT's name for a type.
PRECISIONS = dict.fromkeys(("float32", "float", "f32", "fp32"), "fp32") | dict.fromkeys(("int8", "i8"), "int8")
PRECISIONS |= dict.fromkeys(("float16", "half", "f16", "fp16"), "fp16") | dict.fromkeys(("bfloat16", "bf16"), "bf16")
PRECISIONS |= dict.fromkeys(("float8_e4m3fn", "f8", "fp8"), "fp8")
NARROWEST_FIRST = ("fp8", "int8", "fp16", "bf16")
DATA = ("data", "validate", "recipe")
FOR_MODULES = ("truncate_double", "min_block_size", "require_full_compilation", "torch_executed_ops", "use_cuda_graph")


def precision_named(dtype: Any) -> str:
    if (name := str(dtype).rpartition(".")[2]) not in PRECISIONS:
        raise UsageError(f"kiln does not compute in {dtype}; precision is fp32, tf32, fp16, bf16, fp8 or int8")
    return PRECISIONS[name]


def take_precision(settings: dict[str, Any], is_quantized: bool) -> str | None:
    """What the peers' keywords ask for. None keeps the module's own types."""
    enabled = set(map(precision_named, settings.pop("enabled_precisions", ())))
    keeps_types = settings.pop("use_explicit_typing", False)
    low_type = precision_named(settings.pop("autocast_low_precision_type", "fp16"))
    allows_tf32 = [settings.pop("enable_tf32", False), not settings.pop("disable_tf32", True)]
    if settings.pop("enable_autocast", False):
        return low_type
    if is_quantized:  # its quantizers say which layers have 8 bits
        enabled -= {"fp8", "int8"}
    wanted = None if keeps_types else next((name for name in NARROWEST_FIRST if name in enabled), None)
    if wanted in ("fp8", "int8") and "data" not in settings:
        raise UsageError(
            f'enabled_precisions has {wanted}, and the module no quantizers; write precision="{wanted}", data=...'
        )
    return wanted or ("tf32" if any(allows_tf32) else None)


def take_quantization_config(settings: dict[str, Any]) -> dict[str, Any]:
    """AITune's has the fields of one of kiln's configs, or names one of ModelOpt's."""
    config = settings.pop("quantization_config", {})
    if dataclasses.is_dataclass(config) and not isinstance(config, type):
        config = dataclasses.asdict(config)
    fields = canonical({"quantization_config": config} if isinstance(config, str) else config)
    return {"recipe" if name == "quantization_config" else name: value for name, value in fields.items()}


def translate(options: Mapping[str, Any], is_quantized: bool = False) -> dict[str, Any]:
    """Into the command's options, which are checked at once, and those that are FOR_MODULES."""
    settings = {RENAMED.get(name, name): value for name, value in canonical(options).items()}
    settings = {name: value for name, value in settings.items() if not isinstance(value, str) or value}
    settings = take_quantization_config(settings) | settings
    if not settings.pop("immutable_weights", True):
        raise UsageError(f"kiln has no immutable_weights=False; {TO_FOLLOW_WEIGHTS}")
    for name, advice in REFUSED.items():
        if settings.pop(name, None):
            raise UsageError(f"kiln.compile has no {name}; {advice}")
    if idle := [name for name in WITHOUT_EFFECT if settings.pop(name, None) is not None]:
        logger.warning("These have no effect in kiln: %s", ", ".join(idle))
    if settings.pop("debug", False):
        settings.setdefault("log_level", "debug")
    precision = take_precision(settings, is_quantized)
    if precision and "recipe" not in settings:
        settings.setdefault("precision", precision)
    if settings.get("time_limit", 0) < 0:
        del settings["time_limit"]
    metric = settings.pop("accuracy_algorithm", "l0").lower()
    if "accuracy_threshold" in settings:
        settings["max_error"] = {metric: settings.pop("accuracy_threshold")}
    if settings.pop("decompose_attention", False):
        settings["route"] = f"{settings.get('route', '')} -attention=decomposed"
    if "device" in settings:
        device = settings["device"]
        settings["device"] = f"cuda:{device.gpu_id}" if hasattr(device, "gpu_id") else str(device)
    if is_quantized and ("recipe" in settings or settings.get("precision") in ("int8", "fp8", "auto")):
        raise UsageError("the module is quantized already; precision may only be a float type, for the rest of it")
    Options({name: value for name, value in settings.items() if name not in (*DATA, *FOR_MODULES, "log_level")})
    return settings
