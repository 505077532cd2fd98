"""What the accuracy check costs an FP16 engine in time, by the layers that it widens.

python -m benchmarks.widening MODEL=DATA [MODEL=DATA ...] [--OPTION=VALUE for photos and shapes ...]

Each model is built twice from the same data: with the default limits, and with --max-error none.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.command import kiln, latencies_in_turn


def measure(model: str, data: str, options: list[str], folder: Path) -> str:
    engines = [folder / "checked.kiln", folder / "unchecked.kiln"]
    build = ["build", model, "--precision=fp16", "--data", data, *options]
    report = kiln(*build, "-o", engines[0])
    kiln(*build, "--max-error=none", "-o", engines[1])
    checked, unchecked = map(statistics.median, latencies_in_turn(engines, "--warm-up=0.1", "--duration=0.25"))
    wide = f"{report['product_types'].get('fp32', 0)} of {report['products']}"
    return f"| {Path(model).stem} | {wide} | {checked:.3f} | {unchecked:.3f} | {checked / unchecked:.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="+", metavar="MODEL=DATA")
    arguments, others = parser.parse_known_args()
    print("| Model | Products in FP32 | ms | ms, unchecked | Ratio |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for subject in arguments.subjects:
            model, _, data = subject.partition("=")
            print(measure(model, data, others, Path(scratch)), flush=True)
