"""kiln inside other servers: where its plug-ins for ONNX Runtime and Triton lie, and a short way to use the first."""

import os
from pathlib import Path
from typing import Any

from kiln._library import library
from kiln.errors import KilnError, UsageError


def beside_library(name: str) -> Path:
    return Path(library()._name).resolve().parent / name


def provider_library() -> str:
    """The path to give `onnxruntime.register_execution_provider_library("kiln", path)`."""
    path = beside_library("libonnxruntime_kiln.so")
    if not path.exists():
        raise KilnError("this kiln was built without ONNX Runtime's headers, so it has no execution provider")
    return str(path)


def triton_backend() -> str:
    """The folder that holds libtriton_kiln.so. Its parent is what Triton's `--backend-directory` takes."""
    return str(beside_library("backends") / "kiln")


def provider_devices() -> list[Any]:
    """Registers the provider, unless that has been done."""
    import onnxruntime

    def find() -> list[Any]:
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == "kiln"]

    if not find():
        onnxruntime.register_execution_provider_library("kiln", provider_library())
    return find()


def spell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict):
        return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in value.items())
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str | int | float):
        return str(value)
    raise UsageError(f"the provider's options are text, numbers and paths, not {type(value).__name__}")


def session_options(options: Any = None, *, gpu: int = 0, **settings: object) -> Any:
    """Adds kiln, with these settings, to ONNX Runtime's `SessionOptions` or to new ones, and returns them."""
    import onnxruntime

    devices = provider_devices()
    if not 0 <= gpu < len(devices):
        raise UsageError(f"there is no GPU {gpu}")
    options = options or onnxruntime.SessionOptions()
    spelled = {name: spell(value) for name, value in settings.items() if value is not None}
    options.add_provider_for_devices([devices[gpu]], spelled)
    return options
