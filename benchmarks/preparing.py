"""Options that let a benchmark build its engines in one run, and time them in another."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


def add_build_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--effort", type=int, help="of the builds, from 0 to 5")
    parser.add_argument("--folder", type=Path, help="keeps the engines; one that is there already is not built again")
    parser.add_argument("--prepare", action="store_true", help="builds into --folder, and times nothing")


@contextlib.contextmanager
def engine_folder(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Iterator[Path]:
    if arguments.prepare and not arguments.folder:
        parser.error("--prepare needs --folder")
    with tempfile.TemporaryDirectory() as scratch:
        folder: Path = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
