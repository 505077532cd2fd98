"""The examples run as their docs say, at small sizes."""

import re
import subprocess
import sys

from kit import ROOT


def example(name, *arguments):
    command = [sys.executable, "-m", f"examples.{name}", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_ruined_detector_is_explained_and_repaired(tmp_path):
    shown = example("detector", tmp_path)
    assert "float-bias is broken" in shown
    assert "clips" in shown
    assert shown.count("Check passed") == 2


def test_the_stereo_network_keeps_its_coordinates(tmp_path):
    shown = example("stereo", tmp_path, "--size", "64x96", "--iterations", 4)
    assert "since it computes sampling coordinates" in shown
    assert "Widened" not in shown


def test_the_attention_block_is_tuned_and_pinned(tmp_path):
    assert "Pin the winner" in example("attention", tmp_path)


def test_training_wins_back_half_of_what_int8_lost(tmp_path):
    exact, quantized, *trained = map(float, re.findall(r"([\d.]+)%", example("training", tmp_path)))
    assert exact - quantized > 5
    assert min(trained) > (exact + quantized) / 2
