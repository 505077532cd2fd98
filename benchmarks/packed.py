"""Times square layers with 4-bit weights beside FP16 ones, with a cold L2: python -m benchmarks.packed

Different layers form a chain, so that each one's weights have left the cache by its next turn. Each time is the
whole chain's, divided by its length.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.command import kiln, latencies_in_turn

LAYERS = 4
FEW_ROWS = 16


def fp16_layer(name: str, size: int, seed: int) -> tuple[list[Any], list[Any]]:
    """The nodes that give a weight, and the tensors that they need."""
    values = np.random.default_rng(seed).standard_normal(size * 8 + 1) / size**0.5
    return [], [numpy_helper.from_array(np.resize(values.astype(np.float16), (size, size)), name)]


def int4_layer(name: str, size: int, seed: int, block: int) -> tuple[list[Any], list[Any]]:
    random, deviation = np.random.default_rng(seed), 4.6  # of codes that are spread evenly
    codes = helper.make_tensor(f"{name}.codes", TensorProto.INT4, (size, size), random.bytes(size * size // 2), True)
    scales = (random.standard_normal((size, size // block)) / deviation / size**0.5).astype(np.float16)
    node = helper.make_node("DequantizeLinear", [codes.name, f"{name}.scales"], [name], axis=1, block_size=block)
    return [node], [codes, numpy_helper.from_array(scales, f"{name}.scales")]


def save_chain(layers: list[tuple[list[Any], list[Any]]], size: int, length: int, path: Path) -> Path:
    nodes = [node for own, _ in layers for node in own]
    nodes += [
        helper.make_node("Gemm", [f"x{i}", f"w{i % len(layers)}"], [f"x{i + 1}"], transB=1) for i in range(length)
    ]
    x, y = (helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT16, ["rows", size]) for i in (0, length))
    graph = helper.make_graph(nodes, "chain", [x], [y], [tensor for _, stored in layers for tensor in stored])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path


def main(folder: Path, size: int, block: int, row_counts: list[int], options: list[str]) -> None:
    """With few rows the chain goes round four times, or its launch would count for too much. With many it must not,
    since a weight that is expanded would then be expanded only once."""
    forms = {
        "fp16": [fp16_layer(f"w{i}", size, i) for i in range(LAYERS // 2)],
        "int4": [int4_layer(f"w{i}", size, i, block) for i in range(LAYERS)],
    }
    print("| Rows | FP16, µs | 4 bits, µs | FP16 over 4 bits |\n|---|---|---|---|")
    for rows in row_counts:
        length = LAYERS * (4 if rows <= FEW_ROWS else 1)
        for name, layers in forms.items():
            path = folder / f"{name}-{length}.onnx"
            if not path.exists():
                save_chain(layers, size, length, path)
            kiln("build", path, "--shapes", f"x0:{rows}x{size}", *options, "-o", folder / f"{name}.kiln")
        turns = latencies_in_turn([folder / f"{name}.kiln" for name in forms], "--warm-up=0.1", "--duration=0.2")
        times = [statistics.median(each) * 1e3 / length for each in turns]
        print(f"| {rows} | {times[0]:.1f} | {times[1]:.1f} | {times[0] / times[1]:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8192)
    parser.add_argument("--block", type=int, default=32)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 128, 512, 4096])
    arguments, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), arguments.size, arguments.block, arguments.rows, others)
