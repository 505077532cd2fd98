"""Each kind of tensor: how to see one, how to make another like it, and which stream it is used on."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from kiln import _dlpack
from kiln._dlpack import View
from kiln.errors import UsageError

LEGACY_STREAM = 1  # CUDA's default stream, as the driver and DLPack both name it
ML_DTYPES = {"bfloat16", "float8_e4m3fn", "float8_e5m2"}


class NumPy:
    """Also takes lists and numbers, and converts them to the input's type."""

    gpu: int | None = None

    def view(self, tensor: Any, dtype: str, stream: int) -> View:
        array = np.asarray(tensor)
        if array.dtype.name != dtype or not array.dtype.isnative:
            array = self.convert(array, dtype)
        array = np.require(array, requirements=("C", "A"))
        return View(dtype, array.shape, array.ctypes.data, array)

    def convert(self, array: Any, dtype: str) -> Any:
        wanted = self.type_named(dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            converted = array.astype(wanted)
        if wanted.kind in "iub":
            is_lost = converted != array
        elif not (is_lost := ~np.isfinite(converted)).any():
            return converted
        else:
            is_lost &= np.isfinite(array.astype(np.float64))
        if is_lost.any():
            raise UsageError(f"an input of {dtype} was given {array[is_lost][0]}, which it cannot hold")
        return converted

    def type_named(self, dtype: str) -> np.dtype[Any]:
        if dtype in ML_DTYPES:
            import ml_dtypes  # noqa: F401 (it teaches NumPy those names)
        return np.dtype(dtype)

    def allocate(self, shape: tuple[int, ...], dtype: str, stream: int) -> tuple[Any, int]:
        """A new tensor, and its address."""
        array = np.empty(shape, self.type_named(dtype))
        return array, array.ctypes.data

    def stream(self, given: int | None) -> int:
        return given or LEGACY_STREAM


class PyTorch(NumPy):
    """Its own accessors give what DLPack would, several times as fast."""

    def __init__(self, device: Any) -> None:
        self.torch, self.device = sys.modules["torch"], device
        self.gpu = device.index if device.type == "cuda" else None
        self.names = {
            value: str(value).removeprefix("torch.")
            for value in vars(self.torch).values()
            if isinstance(value, self.torch.dtype)
        }
        if device.type not in ("cpu", "cuda"):
            raise UsageError(f"a tensor is on {device}, which is neither the CPU nor an NVIDIA GPU")

    def view(self, tensor: Any, dtype: str, stream: int) -> View:
        if not isinstance(tensor, self.torch.Tensor) or tensor.device != self.device:
            tensor = self.torch.as_tensor(tensor, device=self.device)
        if not tensor.is_contiguous() or tensor.is_neg():
            tensor = tensor.resolve_neg().contiguous()
        return View(self.names[tensor.dtype], tensor.shape, tensor.data_ptr(), tensor)

    def allocate(self, shape: tuple[int, ...], dtype: str, stream: int) -> tuple[Any, int]:
        tensor = self.torch.empty(shape, dtype=getattr(self.torch, dtype), device=self.device)
        return tensor, tensor.data_ptr()

    def stream(self, given: int | None) -> int:
        current: int = 0 if self.gpu is None else self.torch._C._cuda_getCurrentRawStream(self.gpu)
        if given not in (None, current):  # its allocator would hand out memory that is still in use
            raise UsageError("PyTorch's tensors run on its current stream; choose that with torch.cuda.stream")
        return current or LEGACY_STREAM


class DLPack(NumPy):
    """Any other library. Outputs are its own where it has the array API, and otherwise NumPy's."""

    def __init__(self, example: Any) -> None:
        self.example, self.gpu = example, _dlpack.gpu_of(example)

    def view(self, tensor: Any, dtype: str, stream: int) -> View:
        if _dlpack.gpu_of(tensor) != self.gpu:
            raise UsageError("the tensors of a call must all be on one device")
        return _dlpack.view_of(tensor, stream)

    def allocate(self, shape: tuple[int, ...], dtype: str, stream: int) -> tuple[Any, int]:
        if hasattr(self.example, "__array_namespace__"):
            library = self.example.__array_namespace__()
            if not hasattr(self.example, "at"):  # JAX's arrays must never change, and its empty ones may be shared
                tensor = library.empty(shape, dtype=getattr(library, dtype), device=self.example.device)
                return tensor, self.view(tensor, dtype, stream).address
        if self.gpu is not None:
            raise UsageError("kiln cannot allocate for this kind of tensor; give the outputs as `out`")
        return super().allocate(shape, dtype, stream)


def is_read_only(tensor: Any) -> bool:
    """NumPy's arrays and Python's buffers say so. JAX's arrays, which have `at`, never change."""
    if isinstance(tensor, np.ndarray):
        return not tensor.flags.writeable
    try:
        return memoryview(tensor).readonly
    except (TypeError, BufferError):
        return hasattr(tensor, "at")


NUMPY = NumPy()
pytorch_on = functools.cache(PyTorch)


def framework_of(tensors: Sequence[Any]) -> NumPy:
    """That of the first of PyTorch's tensors on a GPU, or else of the first tensor."""
    tensor = tensors[0] if tensors else None
    if tensor is None:  # an optional input that keeps its default
        tensor = next((each for each in tensors if each is not None), None)
    if "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor):
        on_gpu = (each for each in tensors if getattr(each, "is_cuda", False))
        return pytorch_on((tensor if tensor.is_cuda or len(tensors) == 1 else next(on_gpu, tensor)).device)
    return DLPack(tensor) if hasattr(tensor, "__dlpack__") and not isinstance(tensor, np.ndarray) else NUMPY
