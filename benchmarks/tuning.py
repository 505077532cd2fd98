"""What `kiln tune` gains on networks of the zoo, by a second, independent timing.

python -m benchmarks.tuning [NETWORK[:PRECISION] ...] [--OPTION=VALUE of kiln tune ...]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.command import kiln, latencies_in_turn
from benchmarks.zoo.survey import USUAL, export, lowering

HEADINGS = ["Network", "Precision", "Trials", "Changes", "Default, ms", "Tuned, ms", "Gain"]


def row_for(name: str, precision: str, folder: Path, sweep: list[str]) -> str:
    export(name, folder)
    engines = [folder / "default.kiln", folder / "tuned.kiln"]
    kiln("build", *lowering(folder, precision), "-o", engines[0])
    tuned = kiln("tune", *lowering(folder, precision), *sweep, "-o", engines[1])
    timing = f"--data={folder / 'data.npz'}", "--warm-up=0.2", "--duration=0.3"
    before, after = map(statistics.median, latencies_in_turn(engines, *timing))
    changes = " ".join(knob for knob in tuned["route"].split() if knob not in tuned["default_build_route"].split())
    figures = f"{len(tuned['trials'])} | {changes or 'None'} | {before:.3f} | {after:.3f} | {1 - after / before:.1%}"
    return f"| {name} | {precision.upper()} | {figures} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=USUAL)
    parser.add_argument("--folder", type=Path, help="where the ONNX files are kept from run to run")
    arguments, for_tune = parser.parse_known_args()
    print(f"| {' | '.join(HEADINGS)} |", "|---" * len(HEADINGS) + "|", sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        for case in arguments.cases:
            name, _, precision = case.partition(":")
            print(row_for(name, precision or "fp16", Path(arguments.folder or scratch, name), for_tune), flush=True)
