"""Settings that are checked when they are made. Fields are the command's options, and None leaves the default."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from kiln._options import Options
from kiln.errors import UsageError

File = str | os.PathLike[str]
Shapes = str | Mapping[str, Sequence[int]] | Sequence[int]
Limits = str | Sequence[str] | Mapping[str, float]

Kind = TypeVar("Kind", bound="Config")


@dataclass(frozen=True, kw_only=True)
class Config:
    PRECISIONS: ClassVar[tuple[str, ...]] = ()

    device: str | None = None
    threads: int | None = None
    route: str | None = None
    shapes: Shapes | None = None
    state: Mapping[str, str] | str | None = None

    def __post_init__(self) -> None:
        precision = getattr(self, "precision", None)
        if self.PRECISIONS and precision not in self.PRECISIONS:
            raise UsageError(f"precision is {' or '.join(self.PRECISIONS)}, not {precision!r}")
        Options({name: value for name, value in self.to_dict().items() if name != "recipe"})

    @classmethod
    def from_dict(cls: type[Kind], settings: Mapping[str, Any]) -> Kind:
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(set(settings) - set(names)):
            raise UsageError(f"{cls.__name__} has no {', '.join(unknown)}; it has {', '.join(names)}")
        return cls(**settings)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True, kw_only=True)
class LoweringConfig(Config):
    max_error: Limits | None = None
    hold_out: float | None = None
    keep_io_types: bool = True
    nodes_to_exclude: Sequence[str] = ()
    nodes_to_include: Sequence[str] = ()
    op_types_to_exclude: Sequence[str] = ()
    op_types_to_include: Sequence[str] = ()
    data_max: float | None = None
    init_max: float | None = None
    max_depth_of_reduction: int | None = None
    init_conversion_max_bytes: int | None = None
    opset: int | None = None


@dataclass(frozen=True, kw_only=True)
class AutocastConfig(LoweringConfig):
    PRECISIONS = ("fp16", "bf16")

    precision: str = "fp16"


@dataclass(frozen=True, kw_only=True)
class QuantizingConfig(LoweringConfig):
    recipe: File | Mapping[str, Any] | None = None
    rest: str | None = None
    recover: bool = False
    calibrator: str | None = None
    calibration_method: str | None = None
    """AITune's name for `calibrator`."""
    percentile: float | None = None
    smoothing: float | None = None
    keep_biases: bool = False
    asymmetric: bool = False
    weight_scales: str | None = None
    weights: str | None = None


@dataclass(frozen=True, kw_only=True)
class QuantizeConfig(QuantizingConfig):
    PRECISIONS = ("int8", "fp8")

    precision: str = "int8"
    store_quantized: bool = False
    use_model_opt_post_processing: bool = False
    """AITune's, which has no effect."""


@dataclass(frozen=True, kw_only=True)
class BuildConfig(QuantizingConfig):
    precision: str | None = None
    min_shapes: Shapes | None = None
    opt_shapes: Shapes | None = None
    max_shapes: Shapes | None = None
    target: str | None = None
    effort: int | None = None
    timing_cache: File | None = None
    max_workspace: int | str | None = None
    time_limit: float | None = None


@dataclass(frozen=True, kw_only=True)
class TuneConfig(BuildConfig):
    routes: str | None = None
    routes_file: File | None = None
    search: str | None = None
    cache: File | None = None
    resume: bool = False
    keep_engines: bool = False
    trial_time: float | None = None
    trial_timeout: float | None = None
    duration: float | None = None


@dataclass(frozen=True, kw_only=True)
class BenchConfig(Config):
    warm_up: float | None = None
    duration: float | None = None
    iterations: int | None = None
    streams: int | None = None
    profile: bool = False
