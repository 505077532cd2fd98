"""How time and memory grow with ten times the nodes, and ten times the data: python -m benchmarks.growth"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from examples.shell import KILN

WIDTH = 32


def write_model(path: Path, nodes: int) -> Path:
    """Residual blocks of five nodes, each with weights of its own."""
    random, steps, weights = np.random.default_rng(0), [], []
    for i in range(nodes // 5):
        for name, shape in ((f"w{i}", (WIDTH, WIDTH)), (f"b{i}", (WIDTH,))):
            weights.append(numpy_helper.from_array(random.normal(0, 0.02, shape).astype(np.float32), name))
        steps += [
            helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"p{i}"]),
            helper.make_node("Add", [f"p{i}", f"b{i}"], [f"q{i}"]),
            helper.make_node("Relu", [f"q{i}"], [f"r{i}"]),
            helper.make_node("Add", [f"r{i}", f"x{i}"], [f"s{i}"]),
            helper.make_node("Tanh", [f"s{i}"], [f"x{i + 1}"]),
        ]
    ports = [helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, ["N", WIDTH]) for i in (0, nodes // 5)]
    graph = helper.make_graph(steps, "chain", ports[:1], ports[1:], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def write_data(folder: Path, batches: int, rows: int) -> Path:
    folder.mkdir()
    for number in range(batches):
        np.save(folder / f"{number}.npy", np.random.default_rng(number).normal(size=(rows, WIDTH)).astype(np.float32))
    return folder


def cost(model: Path, data: Path, precision: str) -> tuple[float, float]:
    """The processor's seconds and the peak megabytes of a build."""
    command = ["env", "KILN_CACHE_DIR=", "time", "-f", "%U %S %M", str(KILN), "build", str(model), "--quiet"]
    command += [f"--data={data}", f"--precision={precision}", "--max-error=none", "--device=cpu", "--threads=1"]
    done = subprocess.run([*command, "-o", f"{model}.kiln"], check=True, capture_output=True, text=True)
    user, system, kilobytes = map(float, done.stderr.split()[-3:])
    return user + system, kilobytes / 1e3


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        few, short = write_data(folder / "few", 1, 4), write_model(folder / "short", 100)
        cases = {
            "5,000 and 50,000 nodes": [(write_model(folder / f"m{n}", n), few) for n in (5000, 50000)],
            "200 and 2,000 batches": [(short, write_data(folder / f"d{n}", n, 64)) for n in (200, 2000)],
        }
        for case, pair in cases.items():
            for precision in ("fp32", "fp16", "int8"):
                (a, b), (c, d) = (cost(model, data, precision) for model, data in pair)
                print(
                    f"| {case} | {precision} | {a:.2f}, {c:.2f} | {c / a:.1f} | {b:.0f}, {d:.0f} | {d / b:.1f} |",
                    flush=True,
                )
