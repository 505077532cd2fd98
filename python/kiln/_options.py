"""Keyword arguments as the library's options, and its messages as logging's."""

import ctypes
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kiln import _library
from kiln._library import Handle, call, library
from kiln.errors import UsageError

logger = logging.getLogger("kiln")
LEVELS = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
JOINED_BY = {"mean": ",", "std": ",", "size": "x"}
RENAMED = {"resume": "continue", "low_precision_type": "precision", "calibration_data": "data"}
RENAMED |= {"samples": "data", "calibration_method": "calibrator"}  # AITune's

# Engines go on calling it, so it is never freed.
LOG = _library.Log(lambda _, level, message: logger.log(LEVELS[level], "%s", _library.text(message)))


def shape_text(shape: Any) -> str:
    return "x".join(map(str, shape)) or "scalar"


def texts_of(name: str, value: Any) -> Iterator[str]:
    """As the command would be given them, once for each."""
    if isinstance(value, bool):
        yield str(value).lower()
    elif name.endswith("shapes") and isinstance(value, Mapping):
        yield ",".join(f"{port}:{shape_text(shape)}" for port, shape in value.items())
    elif name.endswith("shapes") and not isinstance(value, str):
        yield shape_text(value)
    elif name in ("max_error", "state") and isinstance(value, Mapping):
        yield from (f"{left}={right}" for left, right in value.items())
    elif isinstance(value, (list, tuple, set)):
        yield from [JOINED_BY[name].join(map(str, value))] if name in JOINED_BY else map(str, value)
    elif value is not None:
        yield os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def canonical(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each option under one name, less those that are None."""
    named = {name.replace("-", "_"): value for name, value in settings.items() if value is not None}
    if "keep_io_types" in named:
        keeps = named.pop("keep_io_types")
        if not isinstance(keeps, bool):
            raise UsageError(f"keep_io_types is True or False, not {keeps!r}")
        named["convert_io"] = not keeps
    if idle := [name for name in ("graph_spec", "use_model_opt_post_processing") if named.pop(name, None)]:
        logger.warning("These have no effect in kiln: %s", ", ".join(idle))
    return {RENAMED.get(name, name): value for name, value in named.items()}


class Options(Handle):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(library().kiln_options_destroy)
        call(library().kiln_options_create, ctypes.byref(self.pointer))
        for name, value in canonical(settings).items():
            for text in texts_of(name, value):
                call(library().kiln_options_set, self.pointer, name.replace("_", "-").encode(), os.fsencode(text))

    def report(self, may_go_on: Callable[[], bool] | None = None) -> "Options":
        self.progress = _library.Progress(lambda *_: may_go_on()) if may_go_on else _library.Progress()
        library().kiln_options_set_reporter(self.pointer, ctypes.byref(_library.Reporter(LOG, self.progress)))
        return self
