"""What --precision auto chooses at several limits: its error on other data, and its time beside each precision's.

python -m benchmarks.auto MODEL DATA VALIDATION [--limits 0.01,0.05,0.15] [--OPTION=VALUE for photos and shapes ...]
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.command import kiln, latencies_in_turn
from examples.shell import KILN

SINGLES = ("tf32", "fp16", "bf16", "int8", "fp8")


def worst_rel(report: Any) -> float:
    """An error that is not finite has no number in the JSON."""
    return max(float("inf") if output["rel"] is None else output["rel"] for output in report["check"]["outputs"])


def median_and_range(times: tuple[float, ...]) -> str:
    return f"{statistics.median(times):.4f} ({min(times):.4f} to {max(times):.4f})"


@dataclass
class Row:
    cells: str
    engine: Path
    validation: list[str]  # the command that judges the engine on other data, less that data's path


def build_single(model: str, options: list[str], precision: str, folder: Path) -> Row:
    engine, unlimited = folder / f"{precision}.kiln", [*options, "--max-error=none"]
    built = kiln("build", model, *unlimited, "--precision", precision, "-o", engine)
    return Row(
        f"| {precision} | | | {worst_rel(built):.3g}", engine, ["compare", str(engine), model, *unlimited, "--data"]
    )


def search(model: str, options: list[str], limit: str, folder: Path) -> Row:
    """A build that misses on validation writes no engine to time, so the saved choice is validated in a second one."""
    engine, build = folder / f"{limit}.kiln", ["build", model, *options, "--precision=auto", f"--max-error=rel={limit}"]
    start = time.perf_counter()
    found = kiln(*build, "-o", engine)
    name = next(mix["mix"] for mix in found["mixes"] if mix.get("chosen"))
    choice = f"{name}, {found['quantized_products']} of {found['products']} products in 8 bits"
    cells = f"| auto at {limit} | {choice} | {time.perf_counter() - start:.0f} s | {worst_rel(found):.3g}"
    return Row(cells, engine, [*build, f"--recipe={found['recipe']}", f"--output={engine}.validated", "--validate"])


def validate(row: Row, data: str) -> str:
    done = subprocess.run([KILN, *row.validation, data, "--json", "--quiet"], stdout=subprocess.PIPE, check=False)
    return f"{worst_rel(json.loads(done.stdout)):.3g}, status {done.returncode}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("model", "data", "validation"):
        parser.add_argument(argument)
    parser.add_argument("--limits", default="0.01,0.05,0.15")
    parser.add_argument("--folder", type=Path, help="where the engines and recipes are kept")
    arguments, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        given, kept = [f"--data={arguments.data}", *others], arguments.folder or Path(scratch)
        rows = [build_single(arguments.model, given, precision, kept) for precision in SINGLES]
        rows += [search(arguments.model, given, limit, kept) for limit in arguments.limits.split(",")]
        times = latencies_in_turn([row.engine for row in rows], "--warm-up=0.1", "--duration=0.25")
        errors = pool.map(lambda row: validate(row, arguments.validation), rows)
        print("| Precision | Choice | Search | rel | rel on validation | ms |\n" + "|---" * 6 + "|")
        for row, error, milliseconds in zip(rows, errors, times, strict=True):
            print(f"{row.cells} | {error} | {median_and_range(milliseconds)} |")
