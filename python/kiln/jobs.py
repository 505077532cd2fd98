"""The command's jobs. Keyword arguments are its options, with underscores, and win over a config's fields.

`data` and `validate` are a path, an iterable of batches, or a reader with get_next(). A batch is a tensor, a tuple of
them, a mapping by input name, or (args, kwargs). `on_report` gets what the command prints with --json.
"""

import contextlib
import ctypes
import dataclasses
import json
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kiln import _data, _library
from kiln._library import library
from kiln._options import Options, canonical
from kiln.configs import AutocastConfig, BenchConfig, BuildConfig, Config, File, QuantizeConfig, TuneConfig
from kiln.errors import Report, UsageError
from kiln.runtime import Engine

OnReport = Callable[[Report], object] | None
FOR_READING = (
    "plugin",
    "state",
    "trust_paths",
    "max_nesting",
    "max_rank",
    "max_nodes",
    "max_tensor_bytes",
    "max_unpacked_bytes",
)


def is_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike))


def as_config(recipe: Any) -> Any:
    """ModelOpt's recipes and configs, and their parts, are pydantic models."""
    if not hasattr(recipe, "model_dump"):
        raise UsageError(f"a recipe holds a {type(recipe).__name__}, where plain values are expected")
    return recipe.model_dump()


def precision_of(recipe: Any) -> str | None:
    """What a recipe itself asks for."""
    if recipe is None or recipe == "default":
        return None
    contents = recipe
    if is_path(recipe) and Path(recipe).is_file():
        with contextlib.suppress(ValueError):  # the library reads YAML, and names any fault
            contents = json.loads(Path(recipe).read_bytes())
    if isinstance(contents, Mapping) and "kiln_recipe" in contents:
        return "auto"
    precision: str | None = perform("recipe", [], None, {"recipe": recipe}).get("precision")
    return precision


def with_files(settings: dict[str, Any], model: File | None, folder: Path) -> dict[str, Any]:
    """The library reads recipes and data from files."""
    if model and "recipe" in settings and "precision" not in settings and "weights" not in settings:
        settings["precision"] = precision_of(settings["recipe"])
    if not is_path(recipe := settings.get("recipe", "")):
        (folder / "recipe.json").write_text(json.dumps(recipe, default=as_config))
        settings["recipe"] = folder / "recipe.json"
    for name in ("data", "validate"):
        if model and not is_path(settings.get(name, "")):
            reading = {option: settings.get(option) for option in FOR_READING}
            engine = Engine(model, device="cpu", is_quiet=True, **reading)
            inputs, states = [port.name for port in engine.inputs], [state.input.name for state in engine.states]
            settings[name] = _data.spool(settings[name], inputs, folder / name, states)
    return settings


@contextlib.contextmanager
def logging_at(level: str | int | None) -> Iterator[None]:
    """Sets the level of kiln's logger for a while, and shows its messages if nothing else would."""
    logger, number = logging.getLogger("kiln"), logging.getLevelName(level.upper()) if isinstance(level, str) else level
    if level is None:
        yield
        return
    if not isinstance(number, int):
        raise UsageError(f"log_level is error, warning, info or debug, or one of logging's numbers, not {level!r}")
    before, handler = logger.level, logging.NullHandler() if logger.hasHandlers() else logging.StreamHandler()
    logger.setLevel(number)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.setLevel(before)
        logger.removeHandler(handler)


def interruptibly(job: str, paths: list[File | None], options: Options | None) -> Report:
    """Python handles signals only in its main thread and between calls, so the job runs in another."""
    interrupted, printed, error = threading.Event(), ctypes.c_char_p(), _library.Error()
    arguments: list[object] = [os.fsencode(path) if path is not None else None for path in paths]
    arguments += [options.report(lambda: not interrupted.is_set()).pointer] if options else []
    with ThreadPoolExecutor(1, "kiln") as pool:
        try:
            status = pool.submit(lambda: library()[f"kiln_{job}"](*arguments, ctypes.byref(printed), error)).result()
        finally:
            interrupted.set()
    report: Report = json.loads(printed.value or "{}")
    library().kiln_report_free(printed)
    _library.check(status, error, report)
    return report


def perform(job: str, paths: list[File | None], config: Config | None, options: Mapping[str, Any]) -> Report:
    if config is not None and not dataclasses.is_dataclass(config):  # AITune's have the same fields as kiln's
        raise UsageError(f"config must be one of kiln's dataclasses, not {type(config).__name__}; see from_dict")
    settings = canonical(vars(config) if config else {}) | canonical(options)
    level = settings.pop("log_level", None)
    Options({name: value for name, value in settings.items() if name not in ("data", "validate", "recipe")})
    with tempfile.TemporaryDirectory(prefix="kiln-") as folder, logging_at(level):
        return interruptibly(job, paths, Options(with_files(settings, paths[0] if paths else None, Path(folder))))


def write(
    job: str, model: File, output: File, config: Config | None, on_report: OnReport, options: Mapping[str, Any]
) -> Path:
    report = perform(job, [model, output], config, options)
    if on_report:
        on_report(report)
    return Path(output)


def build(
    model: File, output: File, config: BuildConfig | None = None, *, on_report: OnReport = None, **options: Any
) -> Path:
    """Lowers the precision, compiles, checks the accuracy, and writes an engine."""
    return write("build", model, output, config, on_report, options)


def autocast(
    model: File, output: File, config: AutocastConfig | None = None, *, on_report: OnReport = None, **options: Any
) -> Path:
    """Converts to FP16 or BF16, checks the accuracy, and writes ONNX."""
    return write("autocast", model, output, config, on_report, options)


def quantize(
    model: File, output: File, config: QuantizeConfig | None = None, *, on_report: OnReport = None, **options: Any
) -> Path:
    """Calibrates, quantizes, checks the accuracy, and writes Q/DQ ONNX. The precision is the recipe's, or int8."""
    is_open = options.get("precision") is None and options.get("recipe") in (None, "default")
    if options.get("weights") or getattr(config, "weights", None):
        if config is not None:  # whose 8 bits do not hold then
            config, options = None, canonical(vars(config) | {"precision": None}) | canonical(options)
    elif config is None and is_open:
        config = QuantizeConfig()
    return write("quantize", model, output, config, on_report, options)


def repair(model: File, output: File, *, on_report: OnReport = None, **options: Any) -> Path:
    """Rewrites another tool's quantized model into the form that TensorRT accepts."""
    return write("repair", model, output, None, on_report, options)


def refit(engine: File, model: File, output: File, *, on_report: OnReport = None, **options: Any) -> Path:
    """Writes an engine again with the weights of an ONNX `model`. With `data` it takes new scales, and is checked."""
    return write("refit", engine, output, None, on_report, options | {"from": model})


def tune(
    model: File, output: File, config: TuneConfig | None = None, *, on_report: OnReport = None, **options: Any
) -> Path:
    """Sweeps build routes behind the accuracy check, and writes the fastest engine. `resume` is --continue."""
    if options.get("dry_run"):
        raise UsageError("a dry run writes nothing; list_routes gives its routes")
    return write("tune", model, output, config, on_report, options)


def list_routes(model: File, config: TuneConfig | None = None, **options: Any) -> list[str]:
    """Those that `tune` would try."""
    routes: list[str] = perform("tune", [model, None], config, options | {"dry_run": True})["routes"]
    return routes


def choose(model: File, **options: Any) -> Report:
    """Tries each precision on `data`, and says which to ship. The report's `options` are for `build`."""
    return perform("choose", [model], None, options)


def compare(model: File, reference: File, **options: Any) -> Report:
    """Measures a model's errors from another, or from a folder of outputs."""
    return perform("compare", [model, reference], None, options)


def bench(model: File, config: BenchConfig | None = None, **options: Any) -> Report:
    """Measures latency and throughput, and with `profile` each kernel."""
    return perform("bench", [model], config, options)


def inspect(model: File, **options: Any) -> Report:
    """Tells what is in the file, and what will run."""
    return perform("inspect", [model], None, options)


def load_recipe(name: File = "default", precision: str | None = None) -> dict[str, Any]:
    """A built-in recipe or a file, as a dict to edit. The default one is FP8's unless `precision` is int8."""
    recipe = perform("recipe", [], None, {"recipe": name, "precision": precision or precision_of(name)})
    recipe.pop("precision", None)
    return recipe


def knobs() -> Report:
    """`tuner_version` and `tuner_options`."""
    return interruptibly("knobs", [], None)


def get_all_build_routes() -> Report:
    """Torch-TensorRT's name for `knobs`."""
    return knobs()


def doctor() -> Report:
    """What this machine has and lacks."""
    return interruptibly("doctor", [], None)
