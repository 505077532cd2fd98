"""ONNX's node tests, each with a change or two that still parses: changing bytes at random seldom gets that far.

python tests/mutants.py FIRST COUNT gives them to the fuzz target beside KILN, and prints those that end it.
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

import conformance
from kit import KILN, ROOT

INTEGERS = [0, 1, -1, 2, -2, 3, 5, 8, 9, -9, 64, 2**31 - 1, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-40, 1e9, 3e38, float("inf"), float("nan")]
TYPES = [1, 2, 3, 5, 6, 7, 9, 10, 11, 13, 16, 17, 22]


def change_list(items, values, pick):
    kind = pick.randrange(4) if items else 0
    if kind == 0:
        items.append(pick.choice(values))
    elif kind == 1:
        del items[pick.randrange(len(items))]
    else:
        items[pick.randrange(len(items))] = pick.choice(values)


def change_attribute(model, pick):
    node = pick.choice(model.graph.node)
    known = onnx.defs.has(node.op_type, node.domain) and onnx.defs.get_schema(node.op_type, node.domain).attributes
    if not known:
        return change_constant(model, pick)
    name = pick.choice(sorted(known))
    attribute = next((each for each in node.attribute if each.name == name), None)
    attribute = attribute or node.attribute.add(name=name, type=int(known[name].type))
    if attribute.type == AttributeProto.INT:
        attribute.i = pick.choice(INTEGERS)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = pick.choice(FLOATS)
    elif attribute.type == AttributeProto.INTS:
        change_list(attribute.ints, INTEGERS, pick)
    else:
        attribute.s = attribute.s[pick.randrange(3) :][:: pick.choice([1, -1])]


def change_constant(model, pick):
    if not model.graph.initializer:
        return change_input(model, pick)
    tensor = pick.choice(model.graph.initializer)
    array = numpy_helper.to_array(tensor)
    values = array.ravel().tolist()
    change_list(values, INTEGERS if array.dtype.kind in "iu" else FLOATS, pick)
    with np.errstate(all="ignore"):
        changed = np.array(values, object).astype(np.int64 if array.dtype.kind == "i" else float).astype(array.dtype)
    tensor.CopyFrom(
        numpy_helper.from_array(changed.reshape(array.shape if changed.size == array.size else -1), tensor.name)
    )


def change_input(model, pick):
    if model.graph.input:
        port = pick.choice(model.graph.input).type.tensor_type
        dims = [dim.dim_value for dim in port.shape.dim]
        if pick.randrange(4):
            change_list(dims, [0, 0, 1, 2, 3, 7], pick)
        else:
            port.elem_type = pick.choice(TYPES)
        del port.shape.dim[:]
        port.shape.dim.extend(onnx.TensorShapeProto.Dimension(dim_value=dim) for dim in dims)


def change_wiring(model, pick):
    node = pick.choice(model.graph.node)
    change_list(node.input if pick.randrange(4) else node.output, ["", *node.input], pick)


def change_opset(model, pick):
    model.opset_import[0].version = pick.randrange(6, 25)


def make(cases, seed):
    pick, model = random.Random(seed), onnx.ModelProto()
    case = pick.choice(cases)
    model.CopyFrom(case.model)
    for port in reversed(model.graph.input):
        value = case.data[0][0].get(port.name)
        if value is not None and pick.random() < (0.9 if value.size < 9 else 0.2):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), port.name))
            model.graph.input.remove(port)
    for output in model.graph.output:
        output.ClearField("type")
    changes = [change_attribute, change_constant, change_input] * 3 + [change_wiring, change_opset]
    for change in pick.choices(changes, k=pick.choice([1, 1, 2, 3])):
        change(model, pick)
    return model.SerializeToString()


def failures(seeds):
    """Each seed that ends the target, with its bytes and its last words."""
    cases = [case for case in conformance.collect() if case.model.ByteSize() < 8000]
    for start in range(0, len(seeds), 500):
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, str(seed)) for seed in seeds[start : start + 500]]
            for file in files:
                file.write_bytes(make(cases, int(file.name)))
            while files:
                command = [Path(KILN).with_name("fuzz_onnx"), *files]
                done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
                if not done.returncode:
                    break
                last, _, words = done.stderr.rpartition(f"{folder}/")[2].partition("\n")
                yield int(last), Path(folder, last).read_bytes(), f"status {done.returncode}: {words}"
                files = files[files.index(Path(folder, last)) + 1 :]


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed, contents, words in failures(range(first, first + count)):
        (ROOT / "build" / f"mutant-{seed}").write_bytes(contents)
        print(f"build/mutant-{seed}: {words[:3000]}", flush=True)
