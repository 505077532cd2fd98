"""Finding where another library's tensor lies, through DLPack."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

from kiln.errors import UsageError

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
TYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class View(NamedTuple):
    """A dense tensor, valid for as long as its `owner` lives."""

    dtype: str
    shape: tuple[int, ...]
    address: int
    owner: object


capsule_pointer = ctypes.PYFUNCTYPE(POINTER(DLTensor), ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def gpu_of(tensor: Any) -> int | None:
    """None in host memory."""
    kind, number = tensor.__dlpack_device__()
    if kind not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise UsageError(f"a tensor is on DLPack's device {kind}, which is neither the CPU nor an NVIDIA GPU")
    return int(number) if kind in (CUDA, CUDA_MANAGED) else None


def is_dense(shape: tuple[int, ...], strides: Any) -> bool:
    step = 1
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1 and strides[axis] != step:
            return 0 in shape
        step *= shape[axis]
    return True


def view_of(tensor: Any, stream: int) -> View:
    """The producer makes `stream` wait for the data. The capsule is never consumed, so it still owns the tensor."""
    capsule = tensor.__dlpack__() if gpu_of(tensor) is None else tensor.__dlpack__(stream=stream)
    described = capsule_pointer(capsule, b"dltensor").contents
    shape = tuple(described.shape[: described.ndim])
    if described.strides and not is_dense(shape, described.strides):
        raise UsageError("a tensor that passes through DLPack must be contiguous; copy it first")
    dtype = TYPE_NAMES.get(described.code, "unknown").format(described.bits) if described.lanes == 1 else "vector"
    return View(dtype, shape, (described.data or 0) + described.byte_offset, capsule)
