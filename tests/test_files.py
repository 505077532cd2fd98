"""Models and engines as files: good ones of every form, and bad ones."""

import os
import subprocess

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from kit import (
    KILN,
    assert_close,
    assert_matches_referee,
    gaussian,
    kiln,
    layer,
    make_model,
    referee,
    refusal,
    run,
    save_model,
    unsanitized,
)

# ---- ONNX ----


def test_external_data_is_found_from_the_models_folder(tmp_path):
    (tmp_path / "a folder").mkdir()
    onnx.save(layer(), path := tmp_path / "a folder" / "model.onnx", save_as_external_data=True, location="weights")
    assert_close(run(path, {"x": gaussian(2, 200)}), referee(layer(), {"x": gaussian(2, 200)}))
    os.truncate(path.with_name("weights"), 100)
    assert "cut short" in refusal("inspect", path)
    path.with_name("weights").unlink()
    assert all(word in refusal("inspect", path) for word in ("model.onnx", '"w"', "beside the model"))


@pytest.mark.parametrize("padding", range(4))
def test_weights_may_lie_at_any_alignment(padding):
    model = make_model("(float[200,100] x) => (float[200,100] y) { y = Add(x, w) }", {"w": gaussian(200, 100, seed=1)})
    model.producer_name = "x" * padding
    assert_matches_referee(model, {"x": gaussian(200, 100)})


def test_functions_sparse_weights_and_nodes_out_of_order():
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 17, "mine" : 1]>
        test (float[2,3] x) => (float[2,3] y) { y = mine.Twice<slope=0.5>(a)  a = Add(x, s) }
        <domain: "mine", opset_import: ["" : 17, "mine" : 1]> Twice<slope> (p) => (r)
               { q = mine.Leak<by: float = @slope>(p)  r = mine.Leak(q) }
        <domain: "mine", opset_import: ["" : 17]> Leak<by: float = 0.1> (p) => (q)
               { q = LeakyRelu<alpha: float = @by>(p) }"""
    )
    values, indices = numpy_helper.from_array(np.float32([7]), "s"), numpy_helper.from_array(np.int64([4]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 3]))
    np.testing.assert_allclose(run(model, {"x": -np.ones((2, 3), np.float32)})["y"], [[-0.05] * 3, [-0.05, 6, -0.05]])


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, 'u = Upsample<mode="linear", scales=[1.0,1.0,2.0,1.5]>(x)  y = Slice<starts=[1], ends=[-1], axes=[2]>(u)'),
        (9, "p = Pad<pads=[0,0,1,0,0,0,0,2], value=3.0>(x)  c = Clip<max=1.0>(p)  y, i = TopK<k=2>(c)"),
        (
            11,
            "s = Softmax(x)  a, b = Split<axis=1, split=[1,3]>(s)  u = Unsqueeze<axes=[0]>(b)  "
            "y = ReduceSum<axes=[0], keepdims=0>(u)",
        ),
        (17, "a, b = Split<axis=1>(x)  y = ReduceL2<axes=[2]>(b)"),
    ],
)
def test_old_opsets(opset, body):
    assert_matches_referee(
        make_model(f"(float[2,4,3,6] x) => (float[?,?,?,?] y) {{ {body} }}", opset=opset), {"x": gaussian(2, 4, 3, 6)}
    )


def test_fields_that_kiln_ignores_survive(tmp_path):
    model = layer()
    model.doc_string, model.graph.node[1].doc_string = "about the model", "about the node"
    model.metadata_props.add(key="labels", value="cat, dog")
    kiln(
        "quantize",
        save_model(model, tmp_path / "in.onnx"),
        "--precision",
        "fp8",
        "--max-error",
        "none",
        "-o",
        tmp_path / "out.onnx",
    )
    written = onnx.load(tmp_path / "out.onnx")
    assert (written.doc_string, written.graph.node[-1].doc_string) == ("about the model", "about the node")
    assert written.metadata_props == model.metadata_props


def test_other_encodings_that_protobuf_allows(tmp_path):
    model = make_model("(float[2,3] x) => (float[3,2] y) { t = Transpose<perm=[1,0]>(x)  y = Add(t, w) }")
    packed = model.SerializeToString().replace(b"\x40\x01\x40\x00", b"\x42\x02\x01\x00")
    assert packed != model.SerializeToString()
    rest = onnx.ModelProto()  # a message that follows another is merged into it
    rest.graph.initializer.append(helper.make_tensor("w", TensorProto.FLOAT, [2], [10, 20]))
    (tmp_path / "m.onnx").write_bytes(packed + rest.SerializeToString())
    x = gaussian(2, 3)
    assert_close(run(tmp_path / "m.onnx", {"x": x}), {"y": x.T + np.float32([10, 20])})


def test_names_that_differ_after_a_nul_are_not_confused(tmp_path):
    model = make_model("(float[2] x) => (float[2] y) { a = Neg(x)  y = Relu(a) }")
    model.graph.initializer.append(numpy_helper.from_array(gaussian(2), "x\0other"))
    model.graph.node[0].input[0] = "x\0other"
    assert "NUL" in refusal("bench", save_model(model, tmp_path / "m.onnx"))


def test_an_absent_output_is_not_an_unnamed_initializer(tmp_path):
    model = make_model("(float[2] x) => (float[2] y) { y = Dropout(x) }")
    model.graph.node[0].output.append("")
    model.graph.initializer.append(numpy_helper.from_array(gaussian(2), ""))
    x = gaussian(2)
    assert (run(save_model(model, tmp_path / "m.onnx"), {"x": x})["y"] == x).all()


@unsanitized
def test_large_weights_are_mapped_and_not_copied(tmp_path):
    side, count = 4096, 6
    model = make_model(
        f"(float[1,{side}] v0) => (float[1,{side}] v{count}) {{ "
        + " ".join(f"v{i + 1} = MatMul(v{i}, w{i})" for i in range(count))
        + " }"
    )
    for i in range(count):
        (2 * np.eye(side, dtype=np.float32)).tofile(tmp_path / f"w{i}")
        weight = model.graph.initializer.add(
            name=f"w{i}", dims=[side, side], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL
        )
        weight.external_data.add(key="location", value=f"w{i}")
    np.save(tmp_path / "x.npy", gaussian(1, side))
    for command in (
        ["build", save_model(model, tmp_path / "big.onnx"), "-o", "big.kiln"],
        ["run", "big.kiln", "-o", "out"],
    ):
        done = subprocess.run(
            ["/usr/bin/time", "-f", "%M", KILN, *command, "--data", "x.npy", "--device", "cpu"],
            cwd=tmp_path,
            capture_output=True,
            check=True,
        )
        assert int(done.stderr.split()[-1]) * 1024 < 1.5 * count * side * side * 4
    np.testing.assert_array_equal(np.load(tmp_path / "out" / "x.npz")[f"v{count}"], gaussian(1, side) * 2**count)


def test_all_unsupported_operators_are_listed_at_once(tmp_path):
    model = make_model(
        "(float[2] x) => (float[2] y) { a = TfIdfVectorizer(x)  b = other.Mystery(a)  y = ImageDecoder(b) }"
    )
    message = refusal("build", save_model(model, tmp_path / "odd.onnx"), "-o", tmp_path / "odd.kiln")
    assert all(word in message for word in ("odd.onnx", 'TfIdfVectorizer (node "a")', "other.Mystery", "ImageDecoder"))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = MatMul(x, x)", 'node "y" (MatMul): matrices of shapes [2, 3] and [2, 3]'),
        ("y = Add(x, missing)", 'nothing defines "missing"'),
        ("a = Relu(y)  y = Add(x, a)", "depends on itself"),
        ("y = Softmax<axis=5>(x)", "axis 5 does not fit rank 2"),
        ("y = Add(x)", "input 1 is missing"),
        ("s = Constant<value_ints=[4294967296,4294967296,3]>()  y = Expand(x, s)", "too large"),
    ],
)
def test_a_bad_model_names_its_fault(body, words, tmp_path):
    message = refusal(
        "bench", save_model(make_model(f"(float[2,3] x) => (float[?,?] y) {{ {body} }}"), tmp_path / "bad.onnx")
    )
    assert "bad.onnx" in message
    assert words in message


def test_nesting_has_a_limit(tmp_path):
    def sized(tag, contents):
        size, length = len(contents), b""
        while size >= 128:
            size, length = size >> 7, length + bytes([size & 127 | 128])
        return bytes([tag << 3 | 2]) + length + bytes([size]) + contents

    graph = b""
    for _ in range(5000):
        graph = sized(1, sized(5, sized(6, graph)))
    (tmp_path / "deep.onnx").write_bytes(sized(7, graph))
    assert "nested" in refusal("inspect", tmp_path / "deep.onnx")


# ---- Engines ----


@pytest.fixture
def engine(tmp_path):
    kiln("build", save_model(layer(), tmp_path / "layer.onnx"), "--precision", "fp16", "-o", tmp_path / "layer.kiln")
    return tmp_path / "layer.kiln"


def test_the_same_choices_give_the_same_bytes(engine, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    kiln(
        "build",
        save_model(layer(), tmp_path / "elsewhere" / "copy.onnx"),
        "--precision",
        "fp16",
        "-o",
        tmp_path / "again.kiln",
    )
    assert (tmp_path / "again.kiln").read_bytes() == engine.read_bytes()


def test_every_byte_of_an_engine_is_checked(engine):
    whole = engine.read_bytes()
    for at in [*range(0, 1500, 23), len(whole) // 2, len(whole) - 1]:
        engine.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert "damaged" in refusal("inspect", engine)
    for damaged in (whole[:-1], whole[:20], whole + b"\0"):
        engine.write_bytes(damaged)
        assert "damaged" in refusal("inspect", engine)
