"""Runs the node tests of the `onnx` package through `kiln run`.

python tests/conformance.py [--device cuda] [--jobs 16] [--together 25] [PATTERN ...]
"""

from __future__ import annotations

import argparse
import fnmatch
import itertools
import os
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, compose, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

KILN = str(Path(os.environ.get("KILN", Path(__file__).parent.parent / "build" / "kiln")).resolve())
PLAIN_TYPES = {
    getattr(TensorProto, name)
    for name in "FLOAT DOUBLE FLOAT16 BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()
}
# An .npz file cannot hold these, so their cases take and give FP32, through Cast nodes.
NARROW_TYPES = {getattr(TensorProto, name) for name in "BFLOAT16 FLOAT8E4M3FN FLOAT8E5M2 INT4 UINT4".split()}

# The cases that kiln may refuse, and why.
REFUSED = {
    "other domains": ["ai_onnx_ml_*", "flexattention*"],
    "training": ["adagrad*", "adam*", "momentum*", "nesterov_momentum"],
    "ONNX Runtime and the test disagree": ["averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"],
    "text and file formats": ["tfidfvectorizer_*", "image_decoder_*", "dequantize*packed*"],
}

# These expect the very numbers that NumPy drew. test_random.py judges their operators by statistics.
DRAWN = ["bernoulli*", "training_dropout", "training_dropout_default*", "training_dropout_mask"]

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto  # every name in it starts with the case's, so cases can share a graph
    data: list[tuple[Arrays, Arrays]]  # inputs and expected outputs
    rtol: float
    atol: float
    is_plain: bool

    @property
    def may_be_refused(self) -> bool:
        return any(fnmatch.fnmatch(self.name, pattern) for patterns in REFUSED.values() for pattern in patterns)


@dataclass(frozen=True)
class Verdict:
    case: Case
    outcome: Literal["right", "refused", "wrong"]
    detail: str = ""

    @property
    def is_acceptable(self) -> bool:
        return self.outcome == "right" or (self.outcome == "refused" and self.case.may_be_refused)


def widen_interface(graph: onnx.GraphProto) -> None:
    for value in graph.input:
        if (narrow := value.type.tensor_type.elem_type) in NARROW_TYPES:
            graph.node.insert(0, helper.make_node("Cast", [value.name + "_wide"], [value.name], to=narrow))
            value.name, value.type.tensor_type.elem_type = value.name + "_wide", TensorProto.FLOAT
    for value in graph.output:
        if value.type.tensor_type.elem_type in NARROW_TYPES:
            graph.node.append(helper.make_node("Cast", [value.name], [value.name + "_wide"], to=TensorProto.FLOAT))
            value.name, value.type.tensor_type.elem_type = value.name + "_wide", TensorProto.FLOAT


def name_arrays(values: Any, tensors: Any) -> Arrays:
    arrays = [numpy_helper.to_array(t) if isinstance(t, TensorProto) else np.asarray(t) for t in tensors]
    is_narrow = [helper.np_dtype_to_tensor_dtype(array.dtype) in NARROW_TYPES for array in arrays]
    return {
        v.name: a.astype(np.float32) if narrow else a for v, a, narrow in zip(values, arrays, is_narrow, strict=True)
    }


def drop_undefined_casts(data: list[tuple[Arrays, Arrays]], lowest: int) -> None:
    """ONNX leaves the cast of a float outside the integer's range undefined, so those elements become zero."""
    for inputs, outputs in data:
        source, result = next(iter(inputs)), next(iter(outputs))
        is_defined = (inputs[source] >= lowest) & (inputs[source] < lowest + 16)
        inputs[source], outputs[result] = inputs[source] * is_defined, outputs[result] * is_defined


def collect() -> list[Case]:
    """The node tests whose inputs and outputs are tensors of types that kiln has."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = collect_testcases(None)  # type: ignore[arg-type]
    cases = []
    for test in tests:
        assert test.model and test.data_sets
        types = {value.type.tensor_type.elem_type for value in [*test.model.graph.input, *test.model.graph.output]}
        if not types <= PLAIN_TYPES | NARROW_TYPES:
            continue
        name = test.name.removeprefix("test_")
        if any(fnmatch.fnmatch(name, pattern) for pattern in DRAWN):
            continue
        model = compose.add_prefix(test.model, name + ".", rename_functions=False)
        widen_interface(model.graph)
        data = [(name_arrays(model.graph.input, x), name_arrays(model.graph.output, y)) for x, y in test.data_sets]
        # ONNX's own runner allows BF16 results two units in the last place.
        rtol = max(test.rtol, 2**-6) if TensorProto.BFLOAT16 in types else test.rtol
        # These expect 1.9e-7 where the exact answer is 0: the rounding noise of NumPy's FP32 transform.
        atol = 1e-6 if name.startswith("dft_inverse") else test.atol
        if fnmatch.fnmatch(name, "cast*_FLOAT*_to_*INT4*"):
            drop_undefined_casts(data, 0 if "UINT" in name else -8)
        cases.append(Case(name, model, data, rtol, atol, types <= PLAIN_TYPES))
    return cases


def difference(case: Case, actual: NDArray[Any], expected: NDArray[Any]) -> str:
    """Empty if the two agree."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind == "f":
        agrees = np.isclose(actual.astype(float), expected.astype(float), case.rtol, case.atol, equal_nan=True)
    else:
        agrees = actual == expected
    if agrees.all():
        return ""
    return f"{np.sum(~agrees)} of {agrees.size} differ: {actual[~agrees][:3]}, not {expected[~agrees][:3]}"


def judge(case: Case, results: list[Arrays]) -> Verdict:
    for (_, expected), actual in zip(case.data, results, strict=True):
        for name in expected:
            if detail := difference(case, actual[name], expected[name]):
                return Verdict(case, "wrong", f"{name}: {detail}")
    return Verdict(case, "right")


def merge(cases: list[Case]) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(cases[0].model)
    for case in cases[1:]:
        model.graph.MergeFrom(case.model.graph)
        model.ir_version = max(model.ir_version, case.model.ir_version)
    return model


def run_as_one(cases: list[Case], device: str) -> list[Verdict]:
    """Runs the cases as one model, so a failure of the command is a failure of them all."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(merge(cases), folder / "model.onnx")
        (folder / "in").mkdir()
        files = [f"{i}.npz" for i in range(len(cases[0].data))]
        for i, file in enumerate(files):
            inputs: dict[str, Any] = {key: array for case in cases for key, array in case.data[i][0].items()}
            np.savez(folder / "in" / file, **inputs)
        command = [KILN, "run", "model.onnx", "--data", "in", "-o", "out", "--device", device, "--threads", "1"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode == 0:
            results = [dict(np.load(folder / "out" / file)) for file in files]
            return [judge(case, results) for case in cases]
    message = " ".join(done.stderr.strip().splitlines()[-1:])
    if done.returncode == 1 and message:
        return [Verdict(case, "refused", message) for case in cases]
    return [Verdict(case, "wrong", f"exit status {done.returncode}: {message}") for case in cases]


def run_group(cases: list[Case], device: str) -> list[Verdict]:
    """Halves a group that fails until the cases at fault stand alone."""
    verdicts = run_as_one(cases, device)
    if len(cases) == 1 or any(verdict.outcome == "right" for verdict in verdicts):
        return verdicts
    return run_group(cases[: len(cases) // 2], device) + run_group(cases[len(cases) // 2 :], device)


def sharing_key(case: Case) -> str:
    """Equal for cases that can run as one model."""
    if case.may_be_refused or case.model.functions:
        return case.name
    return str((sorted((entry.domain, entry.version) for entry in case.model.opset_import), len(case.data)))


def run(cases: list[Case], device: str, jobs: int, together: int) -> list[Verdict]:
    """Up to `together` cases share a process, since starting CUDA costs more than running one."""
    groups = []
    for _, members in itertools.groupby(sorted(cases, key=sharing_key), sharing_key):
        alike = list(members)
        groups += [alike[i : i + together] for i in range(0, len(alike), together)]
    with ThreadPoolExecutor(jobs) as pool:
        return [
            verdict for verdicts in pool.map(lambda group: run_group(group, device), groups) for verdict in verdicts
        ]


def summary(verdicts: list[Verdict]) -> str:
    outcomes = [verdict.outcome for verdict in verdicts]
    right, refused, wrong = (outcomes.count(outcome) for outcome in ("right", "refused", "wrong"))
    return f"{right} of {len(outcomes)} right ({right / max(len(outcomes), 1):.1%}), {refused} refused, {wrong} wrong"


def main() -> int:
    parser = argparse.ArgumentParser(description="Run ONNX's node tests through kiln.")
    parser.add_argument("patterns", nargs="*", default=["*"], help="wildcards for names, such as 'resize_*'")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--together", type=int, help="cases in one model (default: 1 on the CPU, 25 on a GPU)")
    options = parser.parse_args()
    cases = [case for case in collect() if any(fnmatch.fnmatch(case.name, pattern) for pattern in options.patterns)]
    verdicts = run(cases, options.device, options.jobs, options.together or (1 if options.device == "cpu" else 25))

    print("Refused as expected:", *(v.case.name for v in verdicts if v.outcome == "refused" and v.is_acceptable))
    faults = sorted((v for v in verdicts if not v.is_acceptable), key=lambda v: (v.outcome, v.case.name))
    for verdict in faults:
        print(f"{verdict.outcome.upper()} {verdict.case.name}: {verdict.detail[:300]}")
    print(f"onnx {onnx.__version__} on {options.device}")
    print("Plain numeric types:", summary([verdict for verdict in verdicts if verdict.case.is_plain]))
    print("BF16, FP8 and 4-bit:", summary([verdict for verdict in verdicts if not verdict.case.is_plain]))
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
