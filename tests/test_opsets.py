"""Each version of an operator has its own attributes and its own meaning."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper

import kiln
from kit import DEVICE, ROOT, assert_close, floats, gaussian, ints, make_model, referee, save_model

SCHEMAS = [schema for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain]

# ---- Attributes ----

EXAMPLES = {
    AttributeProto.FLOAT: 1.0,
    AttributeProto.INT: 1,
    AttributeProto.STRING: "a",
    AttributeProto.FLOATS: [1.0],
    AttributeProto.INTS: [1],
    AttributeProto.STRINGS: ["a"],
}


def complaint(op_type, opset, **attributes):
    model = make_model("(float[1] x) => (y) { y = Identity(x) }", opset=max(opset, 7))
    model.opset_import[0].version = opset
    model.graph.node[0].CopyFrom(helper.make_node(op_type, ["x"], ["y"], **attributes))
    try:
        kiln.load(model.SerializeToString(), device="cpu", is_quiet=True)
    except kiln.KilnError as error:
        return str(error)
    return ""


def test_the_table_of_attributes_is_current():
    table = subprocess.run([sys.executable, ROOT / "tools" / "attribute_table.py"], capture_output=True, text=True)
    assert (ROOT / "src" / "onnx" / "attribute_table.inc").read_text() == table.stdout, "run make docs"


def test_each_version_of_each_operator_takes_its_own_attributes_and_no_others():
    refusals = 0
    for schema in SCHEMAS:
        own = {(name, attribute.type.value) for name, attribute in schema.attributes.items()}
        versions = [other for other in SCHEMAS if other.name == schema.name]
        ever = {(name, attribute.type.value) for other in versions for name, attribute in other.attributes.items()}
        for name, kind in ever | {("made_up", AttributeProto.INT)}:
            if kind in EXAMPLES:
                message = complaint(schema.name, schema.since_version, **{name: EXAMPLES[kind]})
                is_refused = f"at opset {schema.since_version}: " in message and f"attribute {name}" in message
                assert is_refused == ((name, kind) not in own), (schema.name, schema.since_version, name, message)
                refusals += is_refused
    assert refusals > len(SCHEMAS)


def test_a_refusal_says_when_the_attribute_existed():
    assert "attribute axes only up to opset 17" in complaint("ReduceMean", 19, axes=[0])
    assert "attribute allowzero only from opset 14" in complaint("Reshape", 13, allowzero=1)
    assert "alpha must be a float, but is an integer" in complaint("LeakyRelu", 16, alpha=1)
    assert "before opset 7" in complaint("Reshape", 1, shape=[1])
    assert not complaint("Relu", 1, consumed_inputs=[0])
    assert not complaint("Relu", 14, __note="of a tool")


# ---- Upgrades ----

WEIGHTS = {
    "four": floats(1, 2, 3, 4),
    "two": floats(2, -1),
    "larger": floats(1, 1, 1.7, 2.5),
    "smaller": floats(1, 1, 0.6, 0.45),
    "mixed": floats(1, 1, 0.6, 1.7),
    "state": gaussian(2, 5, 7),
    "picks": np.arange(14).reshape(2, 1, 1, 7) % 5,
    "updates": gaussian(2, 1, 1, 7),
    "boxes": floats(0, 0, 3, 2, 1.5, 0.5, 6, 4).reshape(2, 4),
    "images": ints(1, 0),
    "grid": gaussian(2, 3, 3, 2, scale=0.6),
    "signal": ints(2, 4, 35, 1),
    "nine": np.int64(9),
    "matrix": gaussian(140, 4),
}
COMPUTED = "m = ReduceMax<keepdims=0>(x)  z = Sub(m, m)  s = Add({}, z)  y = Resize(x, s)"
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
SOFTMAXES = ["Softmax", "LogSoftmax", "Hardmax"]
# The opset that changed an operator, and nodes in the form before it.
UPGRADES = [
    (9, "y = BatchNormalization<spatial=1>(x, four, four, four, four)"),
    (
        9,
        """y, z = Scan<num_scan_inputs=1, directions=[1], body=step (float[5,7] s, float[5,7] e) =>
        (float[5,7] t, float[5,7] o) { u = Neg(s)  t = Add(u, e)  o = Tanh(t) }>("", state, x)""",
    ),
    *((9, f'y = Upsample<mode="{mode}", scales=[1.0,1.0,1.7,2.5]>(x)') for mode in ("nearest", "linear")),
    *((10, f'y = Upsample<mode="{mode}">(x, larger)') for mode in ("nearest", "linear")),
    (10, COMPUTED.format("larger").replace("Resize", "Upsample")),
    (10, "y = Slice<starts=[1,-3], ends=[100,-1], axes=[1,3]>(x)"),
    (10, "y = Slice<starts=[1,2], ends=[2,3]>(x)"),
    (10, "y, i = TopK<k=2, axis=1>(x)"),
    *((11, f"y = Clip{limits}(x)") for limits in ("", "<min=-0.5>", "<max=0.5>", "<min=-0.5, max=1.0>")),
    *((11, f"y = Pad<pads=[0,0,1,2,0,0,-1,1], {how}>(x)") for how in ("value=2.0", 'mode="reflect"', 'mode="edge"')),
    *((11, f"y = Resize(x, {scales})") for scales in ("larger", "smaller", "mixed")),
    *((11, f'y = Resize<mode="linear">(x, {scales})') for scales in ("larger", "smaller", "mixed")),
    *((11, COMPUTED.format(scales)) for scales in ("larger", "smaller", "mixed")),
    (11, "y = Scatter<axis=2>(x, picks, updates)"),
    (12, "y = Dropout<ratio=0.5>(x)"),
    *((13, f"y = {name}{axis}(x)") for name in SOFTMAXES for axis in ("", "<axis=0>", "<axis=2>", "<axis=3>")),
    *((13, f"m = Neg(x)  y = {name}<axis=3>(m)") for name in SOFTMAXES),
    (13, "u = Unsqueeze<axes=[0,3,5]>(x)  s = Squeeze<axes=[3]>(u)  t = Squeeze(s)  y = Concat<axis=0>(t, x)"),
    (13, "y = MeanVarianceNormalization(x)"),
    (13, "y, z = Split<axis=1, split=[3,1]>(x)"),
    (14, "y = BatchNormalization(x, four, four, four, four)"),
    (16, "y = RoiAlign<output_height=2, output_width=3>(x, boxes, images)"),
    *(
        (13 if name == "Sum" else 18, f"a = Abs(x)  y = Reduce{name}{axes}(a)")
        for name in REDUCTIONS
        for axes in ("", "<axes=[1,3], keepdims=0>")
    ),
    (18, "y, z = Split<axis=1>(x)"),
    *((20, f"s = Reshape(x, signal)  y = DFT{axis}(s)") for axis in ("", "<axis=2>")),
    *((20, f"y = GridSample{mode}(x, grid)") for mode in ("", '<mode="nearest">', '<mode="bicubic">')),
    (21, "y = GroupNormalization<num_groups=2>(x, two, two)"),
    (29, "y = HammingWindow(nine)"),
]
X = {"x": gaussian(2, 4, 5, 7)}


def old_model(nodes, opset):
    used = {name: value for name, value in WEIGHTS.items() if re.search(rf"\b{name}\b", nodes)}
    model = make_model(f"(float[N,4,H,W] x) => (float[] y) {{ {nodes} }}", used, opset)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def old_models(change, nodes):
    """At the last opset before the change, and at each earlier one that ONNX Runtime has in the same form."""
    model = old_model(nodes, min(change - 1, 22))
    yield model, referee(model, X)
    operator = model.graph.node[-1].op_type
    for opset in sorted({max(schema.since_version, 7) for schema in SCHEMAS if schema.name == operator}):
        if opset < change - 1 and not (operator == "Upsample" and change == 10):
            model = old_model(nodes, opset)
            yield model, referee(model, X)


def test_every_rule_has_a_case():
    rules = re.findall(r'\{(\d+), " ([\w ]+) ",', (ROOT / "src" / "onnx" / "upgrade.c").read_text())
    wanted = {(int(opset), name) for opset, names in rules for name in names.split() if int(opset) > 7}
    assert len(wanted) > 30
    assert not wanted - {(opset, name) for opset, nodes in UPGRADES for name in re.findall(r"= (\w+)", nodes)}


@pytest.mark.parametrize(("change", "nodes"), UPGRADES)
def test_an_old_operator_means_what_it_did_when_run_and_when_rewritten(change, nodes, tmp_path):
    for model, expected in old_models(change, nodes):
        assert_close(kiln.load(model.SerializeToString(), device=DEVICE)(X), expected)
        for opset in {min(max(change, 13), 21), 21}:  # ONNX Runtime lacks some newer versions
            options = {"precision": "fp16", "nodes_to_exclude": ".*", "opset": opset, "device": "cpu", "data": [X]}
            written = kiln.autocast(save_model(model, tmp_path / "old.onnx"), tmp_path / "new.onnx", **options)
            assert onnx.load(written).opset_import[0].version >= opset
            assert_close(referee(written, X), expected, 1e-3)  # the nodes that an upgrade adds may be FP16


@pytest.mark.parametrize("shape", [(0, 4, 5, 7), (2, 4, 0, 7), (2, 4, 5, 0)])
@pytest.mark.parametrize("axis", [1, 2, 3])
@pytest.mark.parametrize("name", SOFTMAXES)
def test_an_old_softmax_of_nothing_keeps_its_shape(name, axis, shape):
    engine = kiln.load(old_model(f"m = Neg(x)  y = {name}<axis={axis}>(m)", 11).SerializeToString(), device=DEVICE)
    assert engine(np.zeros(shape, np.float32))["y"].shape == shape


@pytest.mark.parametrize("name", "Add Sub Mul Div Pow Greater Less Equal".split())
def test_opset_6_broadcasts_only_from_the_last_axis(name):
    """ONNX Runtime has none of these before opset 7, so it runs the newer spelling."""
    nodes = "a = Abs(x)  m = ReduceMax<axes=[0,1], keepdims=0>(a)  r = {}(a, m)  y = Cast<to=1>(r)"
    old = kiln.load(old_model(nodes.format(f"{name}<broadcast=1>"), 6).SerializeToString(), device=DEVICE)
    assert_close(old(X), referee(old_model(nodes.format(name), 12), X))
    with pytest.raises(kiln.UnsupportedError, match="before opset 7"):
        kiln.load(old_model(nodes.format(f"{name}<broadcast=1, axis=1>"), 6).SerializeToString())
