"""What kiln raises."""

from typing import Any

Report = dict[str, Any]
"""The JSON object that the command prints with --json."""


class KilnError(RuntimeError):
    """Any failure."""


class UsageError(KilnError, ValueError):
    """An option or an argument is wrong."""


class UnsupportedError(KilnError):
    """The model is valid, but has something that kiln does not do."""


class CheckMissedError(KilnError):
    """The work was done, but missed an accuracy limit or a rule of TensorRT."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report or {}
