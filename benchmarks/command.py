"""Running the kiln command from a script."""

import json
import subprocess
from pathlib import Path
from typing import Any

from examples.shell import KILN

TURNS = 3


def kiln(*arguments: object) -> Any:
    """Returns the command's report."""
    command = [KILN, *map(str, arguments), "--json", "--quiet"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def latency(engine: Path, *options: str) -> float:
    return float(kiln("bench", engine, *options)["latency_ms"]["median"])


def latencies_in_turn(engines: list[Path], *options: str) -> list[tuple[float, ...]]:
    """Each engine's milliseconds. Taking turns spreads the clock's drift over all of them."""
    turns = [[latency(engine, *options) for engine in engines] for _ in range(TURNS)]
    return list(zip(*turns, strict=True))
