"""The shapes that a compiled module takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kiln.errors import UsageError


@dataclass(frozen=True)
class Input:
    """One `shape`, or a range of three. `dtype` is PyTorch's; the default is the type of the module's weights."""

    shape: Sequence[int] | None = None
    min_shape: Sequence[int] | None = None
    opt_shape: Sequence[int] | None = None
    max_shape: Sequence[int] | None = None
    dtype: Any = None
    name: str | None = None
    format: Any = None
    """Torch-TensorRT's two. An input takes its argument's name, and may have any layout."""

    def __post_init__(self) -> None:
        given = [each for each in (self.min_shape, self.opt_shape, self.max_shape) if each is not None]
        if len(given) != (3 if self.shape is None else 0):
            raise UsageError("an Input takes either shape, or all of min_shape, opt_shape and max_shape")
        low, usual, high = self.range
        if not len(low) == len(usual) == len(high) or not all(
            isinstance(a + b + c, int) and 0 <= a <= b <= c for a, b, c in zip(low, usual, high, strict=True)
        ):
            raise UsageError(f"an Input's extents are whole numbers that rise, unlike {low}, {usual} and {high}")

    @property
    def range(self) -> tuple[tuple[int, ...], ...]:
        """The smallest, the optimal and the largest shape."""
        return tuple(tuple(self.shape or each or ()) for each in (self.min_shape, self.opt_shape, self.max_shape))
