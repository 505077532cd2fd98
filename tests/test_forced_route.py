"""Running the suite with Ampere's kernels shows nothing about a caller that KILN_TEST_ROUTE misses."""

import os
import subprocess
import sys

import pytest

from kit import KILN, SMALL, forcing, kiln_json, unsanitized

pytestmark = unsanitized
CALLERS = {
    "command": [KILN, "build", SMALL, "-o", "small.kiln"],
    "sweep": [
        KILN,
        "tune",
        SMALL,
        "--routes=-fuse=[on|off]",
        "--duration=0.01",
        "--trial-time=0.01",
        "-o",
        "small.kiln",
    ],
    "trtexec": [KILN, "trtexec", f"--onnx={SMALL}", "--saveEngine=small.kiln", "--skipInference"],
    "python": [sys.executable, "-c", "import sys, kiln; kiln.build(sys.argv[1], 'small.kiln')", SMALL],
}


def route_built_by(command, forced, folder):
    environment = os.environ | forcing(forced)
    if command[0] == sys.executable:
        environment.pop("LD_PRELOAD")  # pytest's own process has none
    subprocess.run(command, cwd=folder, env=environment, check=True)
    return kiln_json("inspect", folder / "small.kiln")["route"].split()


@pytest.mark.parametrize("caller", CALLERS)
def test_it_reaches_each_caller(caller, tmp_path):
    assert "-tensor-cores=ampere" in route_built_by(CALLERS[caller], "-tensor-cores=ampere", tmp_path)


def test_a_given_route_wins(tmp_path):
    route = route_built_by([*CALLERS["command"], "--route=-fuse=on"], "-fuse=off -tensor-cores=ampere", tmp_path)
    assert "-fuse=off" not in route
    assert "-tensor-cores=ampere" in route
