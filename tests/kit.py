"""What the tests share: running the command, making small models, and ONNX Runtime as the referee.

KILN names the command (default build/kiln) and KILN_TEST_DEVICE the device (default cpu). KILN_TEST_SCALE=10 makes the
random and the repeated tests ten times as long. KILN_TEST_ROUTE goes under every route.
"""

import json
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

ROOT = Path(__file__).resolve().parent.parent
KILN = os.environ.get("KILN", str(ROOT / "build" / "kiln"))
PROVIDER = Path(KILN).with_name("libonnxruntime_kiln.so")
DEVICE = os.environ.get("KILN_TEST_DEVICE", "cpu")
FIXTURES = ROOT / "tests" / "fixtures"
SMALL, SMALL_DATA = FIXTURES / "small.onnx", FIXTURES / "small.npy"
SCALE = int(os.environ.get("KILN_TEST_SCALE", 1))
SIXTEEN_BIT = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
COMMANDS_WITH_A_DEVICE = ("build", "choose", "run", "bench", "autocast", "quantize", "compare")

unsanitized = pytest.mark.skipif("/sanitize/" in KILN, reason="ASan has its own allocator, and maps terabytes")
onnxruntime.set_default_logger_severity(4)


# ---- The command ----


def forcing(route):
    """The environment that puts a route under all that the command or the Python package does."""
    library = str(Path(KILN).with_name("libforced_route.so").resolve())
    return {"KILN_TEST_ROUTE": route, "LD_PRELOAD": library, "KILN_LIBRARY": library}


def kiln(*arguments, status=0, env=None):
    """Runs the command on the test device, asserts its exit status (unless None) and returns the finished process."""
    words = [str(argument) for argument in arguments]
    if words and words[0] in COMMANDS_WITH_A_DEVICE and not {"--device", "--target"} & set(words):
        words += ["--device", DEVICE]
    environment = os.environ | (env or {})
    done = subprocess.run([KILN, *words], capture_output=True, text=True, errors="replace", env=environment)
    assert status in (None, done.returncode), f"kiln {' '.join(words)} exited {done.returncode}:\n{done.stderr}"
    return done


def kiln_json(*arguments, status=0):
    return json.loads(kiln(*arguments, "--json", status=status).stdout)


def refusal(*arguments, status=1, env=None):
    """The one message of a command that fails."""
    [message] = kiln(*arguments, "--quiet", status=status, env=env).stderr.split("\nSee ")[0].splitlines()
    return message


def run_batches(model, batches, *options):
    """`kiln run` on a file or a ModelProto. Each batch, and each result, maps names to arrays."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = save_model(model, folder / "model.onnx") if isinstance(model, onnx.ModelProto) else model
        data = save_batches(batches, folder / "data")
        kiln("run", path, "--data", data, "-o", folder / "out", *options)
        return [dict(np.load(folder / "out" / file.name)) for file in sorted(data.iterdir())]


def run(model, inputs, *options):
    return run_batches(model, [inputs], *options)[0]


def pinned(kind):
    return set(json.loads((FIXTURES / "interface.json").read_text())[kind].split())


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(page):
    """The arguments of each kiln command that a page shows."""
    lines = "".join(code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("kiln ")]


# ---- Models and data ----


def make_model(text, weights=None, opset=17):
    """From ONNX's text form, less the graph's name: "(float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }"."""
    ir_version = max(8, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> test {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in (weights or {}).items())
    return model


def layer():
    text = "(float[N,200] x) => (float[N,100] y) { p = MatMul(x, w)  y = Relu(p) }"
    return make_model(text, {"w": gaussian(200, 100)})


def save_model(model, path):
    onnx.save(model, path)
    return path


def save_batches(batches, folder):
    folder.mkdir(parents=True)
    for number, batch in enumerate(batches):
        np.savez(folder / f"{number:04}.npz", **batch)
    return folder


def gaussian(*shape, scale=1.0, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape) * scale, np.float32)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def element_types(model):
    """Of every value of the top graph, by name. Raises if the model's types do not agree."""
    graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    types = {v.name: v.type.tensor_type.elem_type for v in [*graph.input, *graph.value_info, *graph.output]}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


# ---- The referee ----


def referee(model, inputs, optimize=False):
    """ONNX Runtime's outputs for a file or a ModelProto, by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def rel(actual, expected):
    """The norm of the error over the norm of `expected`."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm((actual - expected).ravel()) / max(np.linalg.norm(expected.ravel()), 1e-30))


def assert_close(actual, expected, limit=1e-4):
    """Same names, shapes and types. Floats are within `limit` by `rel`; all else, non-finite values too, is equal."""
    assert actual.keys() == expected.keys()
    for name, want in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        rounded = np.isfinite(want) if want.dtype.kind == "f" else np.zeros(want.shape, bool)
        np.testing.assert_array_equal(got[~rounded], want[~rounded], name)
        assert rel(got[rounded], want[rounded]) <= limit, name


def assert_matches_referee(model, inputs, *options, limit=1e-4):
    assert_close(run(model, inputs, *options), referee(model, inputs), limit)
