"""The C library, as include/kiln declares it. ctypes releases the GIL for each call."""

import ctypes
import functools
import importlib.util
import os
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint, c_void_p
from pathlib import Path

from kiln.errors import CheckMissedError, KilnError, Report, UnsupportedError, UsageError

PACKAGE = Path(__file__).parent
CALL_HOST, CALL_NO_GRAPH = 1, 2
BAD_USAGE, UNSUPPORTED, CHECK_MISSED = 1, 4, 8

Dims = POINTER(c_int64)
Error = ctypes.c_char * 2048
Log = CFUNCTYPE(None, c_void_p, c_int, c_char_p)
Progress = CFUNCTYPE(c_bool, c_void_p, c_char_p, c_int64, c_int64)


class Reporter(ctypes.Structure):
    _fields_ = (("log", Log), ("progress", Progress), ("user", c_void_p))


class Port(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_int),
        ("rank", c_int),
        *((name, Dims) for name in ("dims", "min_dims", "opt_dims", "max_dims")),
    )


class State(ctypes.Structure):
    _fields_ = (("input", POINTER(Port)), ("output", c_char_p), ("axis", c_int), ("capacity", c_int64))


class Tensor(ctypes.Structure):
    _fields_ = (("type", c_int), ("rank", c_int), ("dims", Dims), ("data", c_void_p))


class KernelTime(ctypes.Structure):
    _fields_ = (
        ("kind", c_char_p),
        ("precision", c_char_p),
        ("nodes", POINTER(c_char_p)),
        ("node_count", c_int),
        ("milliseconds", c_double),
    )


PlaceOutput = CFUNCTYPE(c_void_p, c_void_p, c_int, POINTER(Tensor))
Profile = CFUNCTYPE(None, c_void_p, POINTER(KernelTime))


class Call(ctypes.Structure):
    _fields_ = (
        ("inputs", POINTER(Tensor)),
        ("input_count", c_int),
        ("flags", c_uint),
        ("place_output", PlaceOutput),
        ("profile", Profile),
        ("user", c_void_p),
        ("stream", c_void_p),
    )


# Each has its result, and then its arguments. Those that are missing take only pointers, and give a status.
SIGNATURES = {
    "version": (c_char_p,),
    "engine_load_bytes": (c_int, c_char_p, c_size_t, c_void_p, c_void_p, c_void_p),
    "engine_device": (c_char_p, c_void_p),
    "engine_input": (POINTER(Port), c_void_p, c_int),
    "engine_optional_input": (POINTER(Port), c_void_p, c_int),
    "engine_output": (POINTER(Port), c_void_p, c_int),
    "engine_state": (POINTER(State), c_void_p, c_int),
    "context_truncate_state": (c_int, c_void_p, c_int64, c_void_p),
}


def find_nvrtc() -> None:
    """Tells the library where pip has put NVRTC. It takes one that suits. A sweep's workers inherit the folders."""
    spec = importlib.util.find_spec("nvidia")
    packages = (spec and spec.submodule_search_locations) or ()
    found = [path for folder in packages for path in Path(folder).absolute().glob("*/lib/libnvrtc.so.1?")]
    folders = [*os.environ.get("KILN_NVRTC_PATH", "").split(":"), *(str(path.parent) for path in sorted(found))]
    os.environ["KILN_NVRTC_PATH"] = ":".join(dict.fromkeys(filter(None, folders)))


@functools.cache
def library() -> ctypes.CDLL:
    find_nvrtc()
    loaded = ctypes.CDLL(os.environ.get("KILN_LIBRARY") or str(PACKAGE / "lib" / "libkiln.so.0"))
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(loaded, f"kiln_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


def text(chars: bytes) -> str:
    return chars.decode(errors="replace")


def check(status: int, error: "ctypes.Array[ctypes.c_char]", report: Report | None = None) -> None:
    if status == CHECK_MISSED:
        raise CheckMissedError(text(error.value), report)
    if status:
        raise {BAD_USAGE: UsageError, UNSUPPORTED: UnsupportedError}.get(status, KilnError)(text(error.value))


def call(function: Callable[..., int], *arguments: object) -> None:
    """For a function whose last argument is its error."""
    error = Error()
    check(function(*arguments, error), error)


class Handle:
    """Destroys an object of the library, before the `parent` that it needs."""

    def __init__(self, destroy: Callable[[c_void_p], object], parent: "Handle | None" = None) -> None:
        self.pointer, self.destroy, self.parent = c_void_p(), destroy, parent
        self.child_count, self.is_dropped = 0, False
        self.lock: threading.RLock = parent.lock if parent else threading.RLock()
        with self.lock:
            if parent:
                parent.child_count += 1

    def __del__(self) -> None:
        """The collector finalizes the members of a cycle in any order, so a parent may have to wait."""
        with self.lock:
            self.is_dropped = True
            if self.child_count:
                return
            self.destroy(self.pointer)
            if self.parent:
                self.parent.child_count -= 1
                if self.parent.is_dropped:
                    self.parent.__del__()
