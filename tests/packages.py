"""Installing with pip into a new environment. It builds kiln twice, so only `make test-packages` runs it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kit import ROOT, SMALL, SMALL_DATA

USE = f"""
import numpy, kiln
x = numpy.load("{SMALL_DATA}")
engine = kiln.load(kiln.tune("{SMALL}", "tuned.kiln", data=x, routes="-fuse=[on|off]", duration=0.1))
assert kiln.__file__.startswith(sys.prefix) and engine(x)["y"].shape == (2, 8)
import ctypes, os
assert ctypes.CDLL(kiln.provider_library()).CreateEpFactories
assert os.listdir(kiln.triton_backend()) == ["libtriton_kiln.so"]
"""
USE_PYTORCH = """
sys.path.append(sys.argv[1])
import torch
assert torch.nn.Conv2d(32, 32, 3)(torch.ones(8, 32, 64, 64)).isfinite().all()
"""


@pytest.mark.parametrize("source", ["git", "wheel"])
def test_a_new_environment(source, tmp_path):
    def run(*words):
        plain = {name: value for name, value in os.environ.items() if not name.startswith("KILN")}
        return subprocess.run(words, cwd=tmp_path, env=plain, check=True, stdout=subprocess.PIPE, text=True).stdout

    run(sys.executable, "-m", "venv", "venv")
    programs = tmp_path / "venv" / "bin"
    run(programs / "pip", "install", f"git+file://{ROOT}" if source == "git" else next(ROOT.glob("build/wheel/*.whl")))
    int8 = ["--precision", "int8", "--data", SMALL_DATA, "--max-error", "rel=0.25"]
    run(programs / "kiln", "build", SMALL, *int8, "-o", "small.kiln")
    assert "Throughput" in run(programs / "kiln", "trtexec", "--loadEngine=small.kiln", "--duration=0.1")
    for first, second in ((USE, USE_PYTORCH), (USE_PYTORCH, USE)):
        run(programs / "python", "-c", f"import sys{first}{second}{first}", Path(torch.__file__).parent.parent)
    if source == "wheel":
        needed = run("ldd", next(tmp_path.rglob("kiln/lib/libkiln.so.0"))).splitlines()
        assert all("kiln.libs" in line for line in needed if any(n in line for n in ("dnnl", "jansson", "zip", "png")))
