"""All that needs PyTorch. The functions of the same names in `kiln` import it when they are called."""

from kiln.pytorch.backend import backend
from kiln.pytorch.compiled import CompiledModule, load_module
from kiln.pytorch.compiler import compile_module
from kiln.pytorch.quantized import QuantizedModule, quantize_module
from kiln.pytorch.timing import bench_module
from kiln.pytorch.training import TrainableModule, fine_tune

__all__ = [
    "CompiledModule",
    "QuantizedModule",
    "TrainableModule",
    "backend",
    "bench_module",
    "compile_module",
    "fine_tune",
    "load_module",
    "quantize_module",
]
