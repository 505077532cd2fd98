"""The source depends one way: among its folders, and among its files."""

import graphlib
import re
import subprocess
from pathlib import Path

import pytest

from kit import KILN, ROOT


def test_folders_depend_one_way():
    section = (ROOT / "docs" / "architecture.md").read_text().split("\n## Folders")[1].split("\n## ")[0]
    table = re.findall(r"^\| (`.*?`) \|", section, re.M)
    layers = [" ".join(re.findall(r"\w+", row)) for row in table if row not in ("`cli`", "`servers`")]
    height = {folder: number for number, names in enumerate(layers) for folder in names.split()}
    for source in (ROOT / "src").rglob("*.[ch]"):
        own = source.relative_to(ROOT / "src").parts[0]
        for used in set(re.findall(r'#include "(\w+)/', source.read_text())) - {"kiln", own}:
            assert height[used] < height.get(own, 0), f"{source} includes {used}"


def test_no_files_use_each_other_in_a_circle():
    folder = Path(KILN).parent / "CMakeFiles" / "kiln_objects.dir"
    if not folder.exists():
        pytest.skip("the library was built elsewhere")
    objects = {
        source.relative_to(ROOT): folder / f"{source.relative_to(ROOT)}.o" for source in (ROOT / "src").rglob("*.c")
    }

    def symbols(path, which):
        return subprocess.check_output(["nm", "--extern-only", "--just-symbols", which, path], text=True).split()

    built = {source: path for source, path in objects.items() if path.exists()}
    home = {symbol: source for source, path in built.items() for symbol in symbols(path, "--defined-only")}
    uses = {
        source: {home[name] for name in symbols(path, "--undefined-only") if name in home}
        for source, path in built.items()
    }
    assert (
        len(list(graphlib.TopologicalSorter(uses).static_order())) > 100
    )  # it raises on a circle, and names the files
