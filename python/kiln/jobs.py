"""The command's jobs. Keyword arguments are its options, with underscores, and win over a config's fields.

`data` and `validate` are a path, an iterable of batches, or a reader with get_next(). A batch is a tensor, a tuple of
them, or a mapping by input name. `on_report` gets what the command prints with --json.
"""

import ctypes
import json
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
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
    "trust_paths",
    "max_nesting",
    "max_rank",
    "max_nodes",
    "max_tensor_bytes",
    "max_unpacked_bytes",
)


def is_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike))


def precision_of(recipe: object) -> str | None:
    """What a recipe itself asks for."""
    if is_path(recipe) and Path(str(recipe)).is_file():
        recipe = json.loads(Path(str(recipe)).read_bytes())
    if not isinstance(recipe, Mapping):
        return "fp8" if str(recipe).endswith("fp8") else None
    return "auto" if "kiln_recipe" in recipe else "int8" if '"num_bits": 8' in json.dumps(recipe) else "fp8"


def with_files(settings: dict[str, Any], model: File | None, folder: Path) -> dict[str, Any]:
    """The library reads recipes and data from files."""
    if "recipe" in settings:
        settings.setdefault("precision", precision_of(settings["recipe"]))
    if isinstance(settings.get("recipe"), Mapping):
        (folder / "recipe.json").write_text(json.dumps(settings["recipe"]))
        settings["recipe"] = folder / "recipe.json"
    for name in ("data", "validate"):
        if model and not is_path(settings.get(name, "")):
            reading = {option: settings.get(option) for option in FOR_READING}
            ports = Engine(model, device="cpu", is_quiet=True, **reading).inputs
            settings[name] = _data.spool(settings[name], [port.name for port in ports], folder / name)
    return settings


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
    if config is not None and not isinstance(config, Config):
        raise UsageError(f"config must be one of kiln's dataclasses, not {type(config).__name__}; see from_dict")
    settings = canonical(config.to_dict() if config else {}) | canonical(options)
    Options({name: value for name, value in settings.items() if name not in ("data", "validate", "recipe")})
    with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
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
    is_open = config is None and options.get("precision") is None and precision_of(options.get("recipe")) is None
    return write("quantize", model, output, QuantizeConfig() if is_open else config, on_report, options)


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
    """A built-in recipe or a JSON file, as a dict to edit. The default one is FP8's unless `precision` is int8."""
    return perform("recipe", [], None, {"recipe": name, "precision": precision})


def knobs() -> Report:
    """`tuner_version` and `tuner_options`."""
    return interruptibly("knobs", [], None)


def get_all_build_routes() -> Report:
    """Torch-TensorRT's name for `knobs`."""
    return knobs()


def doctor() -> Report:
    """What this machine has and lacks."""
    return interruptibly("doctor", [], None)
