"""kiln compiles ONNX models and PyTorch modules, checks them on your data, and runs them."""

from kiln._library import library, text
from kiln.configs import AutocastConfig, BenchConfig, BuildConfig, QuantizeConfig, TuneConfig
from kiln.errors import CheckMissedError, KilnError, UnsupportedError, UsageError
from kiln.inputs import Input
from kiln.jobs import (
    autocast,
    build,
    choose,
    compare,
    doctor,
    get_all_build_routes,
    inspect,
    knobs,
    list_routes,
    load_recipe,
    refit,
    repair,
    tune,
)
from kiln.modules import bench, compile, fake_quantize, fine_tune, load_module, quantize
from kiln.runtime import Context, Engine, KernelTime, Port, State, load
from kiln.servers import provider_library, session_options, triton_backend

__version__ = text(library().kiln_version())
__all__ = [
    "AutocastConfig",
    "BenchConfig",
    "BuildConfig",
    "CheckMissedError",
    "Context",
    "Engine",
    "Input",
    "KernelTime",
    "KilnError",
    "Port",
    "QuantizeConfig",
    "State",
    "TuneConfig",
    "UnsupportedError",
    "UsageError",
    "autocast",
    "bench",
    "build",
    "choose",
    "compare",
    "compile",
    "doctor",
    "fake_quantize",
    "fine_tune",
    "get_all_build_routes",
    "inspect",
    "knobs",
    "list_routes",
    "load",
    "load_module",
    "load_recipe",
    "provider_library",
    "quantize",
    "refit",
    "repair",
    "session_options",
    "triton_backend",
    "tune",
]
