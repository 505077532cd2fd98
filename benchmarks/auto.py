"""What --precision auto chooses at several limits: its error on other data, and its time beside each precision's.

python -m benchmarks.auto MODEL DATA VALIDATION [--limits 0.01,0.05,0.15] [--OPTION=VALUE for photos and shapes ...]
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.command import kiln
from examples.shell import KILN

SINGLES = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8")
TURNS = 3


def worst_rel(report: Any) -> float:
    """An error that is not finite has no number in the JSON."""
    return max(float("inf") if output["rel"] is None else output["rel"] for output in report["check"]["outputs"])


def times_in_turn(engines: list[Path]) -> list[str]:
    brief = ["--warm-up=0.1", "--duration=0.25"]
    turns = [[kiln("bench", engine, *brief)["latency_ms"]["median"] for engine in engines] for _ in range(TURNS)]
    return [f"{statistics.median(each):.4f} ({min(each):.4f} to {max(each):.4f})" for each in zip(*turns, strict=True)]


def build_single(build: list[str], compare: list[str], precision: str, engine: Path) -> str:
    built = kiln(*build, "--precision", precision, "--max-error=none", "-o", engine)
    validated = kiln("compare", engine, *compare, "--max-error=none")
    return f"| {precision} | | | {worst_rel(built):.3g} | {worst_rel(validated):.3g} |"


def search(build: list[str], limit: str, validation: Path, engine: Path) -> str:
    """A build that misses on validation writes no engine to time, so the saved choice is validated in a second one."""
    build, start = [*build, "--precision=auto", f"--max-error=rel={limit}"], time.perf_counter()
    found = kiln(*build, "-o", engine)
    seconds = time.perf_counter() - start
    again = [KILN, *build, f"--recipe={found['recipe']}", f"--validate={validation}", f"--output={engine}.validated"]
    validated = subprocess.run([*again, "--json", "--quiet"], stdout=subprocess.PIPE, check=False)
    name = next(mix["mix"] for mix in found["mixes"] if mix.get("chosen"))
    choice = f"{name}, {found['quantized_products']} of {found['products']} products in 8 bits"
    outcome = f"{worst_rel(json.loads(validated.stdout)):.3g}, status {validated.returncode}"
    return f"| auto at {limit} | {choice} | {seconds:.0f} s | {worst_rel(found):.3g} | {outcome} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("model", "data", "validation"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("--limits", default="0.01,0.05,0.15")
    parser.add_argument("--folder", type=Path, help="where the engines and recipes are kept")
    arguments, options = parser.parse_known_args()
    command, limits = ["build", str(arguments.model), f"--data={arguments.data}", *options], arguments.limits.split(",")
    comparison = [str(arguments.model), f"--data={arguments.validation}", *options]
    with tempfile.TemporaryDirectory() as scratch:
        files = {name: (arguments.folder or Path(scratch)) / f"{name}.kiln" for name in (*SINGLES, *limits)}
        rows = [build_single(command, comparison, precision, files[precision]) for precision in SINGLES]
        rows += [search(command, limit, arguments.validation, files[limit]) for limit in limits]
        print("| Precision | Choice | Search | rel | rel on validation | ms |\n" + "|---" * 6 + "|")
        for row, milliseconds in zip(rows, times_in_turn(list(files.values())), strict=True):
            print(f"{row} {milliseconds} |")
