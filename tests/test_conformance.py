import os
import subprocess

import conformance
import kit


def test_node_tests_are_right_or_refused():
    together = 1 if kit.DEVICE == "cpu" else 25
    verdicts = conformance.run(conformance.collect(), kit.DEVICE, os.cpu_count(), together)
    assert [f"{v.case.name}: {v.detail}" for v in verdicts if not v.is_acceptable] == []
    plain = [verdict.outcome for verdict in verdicts if verdict.case.is_plain]
    assert plain.count("right") >= 0.95 * len(plain) > 1000


def test_the_list_of_operators_is_current():
    table = subprocess.run([kit.ROOT / "build" / "operator_table"], capture_output=True, text=True, check=True).stdout
    assert (kit.ROOT / "docs" / "operators.md").read_text() == table, "run make docs"
