"""In INT8, a residual block's last layer and its shortcut get tied scales, and run as one product."""

import json

import onnx
import pytest
from onnx import numpy_helper

from kit import gaussian, kiln, kiln_json, make_model, referee, rel, run, save_batches, save_model, unsanitized

INPUTS = {"x": gaussian(2, 32, 9, 9, seed=9)}


def block(stride=1, inner=1, main=1, is_shortcut_first=False, more="", outputs=""):
    """`inner` scales the main branch's activation, and `main` its share of the sum. Some filters are zero."""
    strides = f"strides=[{stride},{stride}]"
    branches = [f"h = Conv<pads=[1,1,1,1], {strides}>(x, u)  r = Relu(h)  a = Conv(r, w, bias)"]
    branches.insert(0 if is_shortcut_first else 1, f"b = Conv<{strides}>(x, v)")
    last, shortcut = gaussian(96, 48, 1, 1, scale=0.2 * main / inner), gaussian(96, 32, 1, 1, scale=0.2, seed=1)
    last[:2], shortcut[1:3] = 0, 0
    return make_model(
        f"""(float[N,32,9,9] x) => (float[N,8,H,W] y{outputs}) {{
            {"  ".join(branches)}  c = Add(a, b)  d = Relu(c)  y = Conv(d, head)  {more} }}""",
        {"u": gaussian(48, 32, 3, 3, scale=0.06 * inner), "w": last, "v": shortcut}
        | {"bias": gaussian(96, scale=0.1), "head": gaussian(8, 96, 1, 1, scale=0.1)},
    )


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_batches([{"x": gaussian(4, 32, 9, 9, seed=seed)} for seed in range(4)], tmp_path / "data")


def lower(command, model, *options):
    output = "out.onnx" if command == "quantize" else "out.kiln"
    kiln(command, save_model(model, "model.onnx"), "--precision=int8", "--data=data", *options, "-o", output)
    return output


def is_joined(file, *options):
    kernels = kiln_json("inspect", file, *options)["kernels"]
    return len([kernel for kernel in kernels if kernel["flops"]]) == 3


def error(file, model):
    return rel(run(file, INPUTS)["y"], referee(model, INPUTS)["y"])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, []),
        ({"stride": 2}, []),
        ({"is_shortcut_first": True}, []),
        ({"inner": 50}, []),
        ({"inner": 0.02}, []),
        ({"main": 100}, []),
        ({"main": 0.01}, []),
        ({}, ["--smoothing=0"]),
        ({"stride": 2}, ["--min-shapes=x:1x32x9x9", "--max-shapes=x:16x32x9x9"]),
    ],
)
def test_both_layers_become_one_product(shape, options):
    model = block(**shape)
    engine = lower("build", model, *options)
    assert is_joined(engine)
    assert error(engine, model) < 0.025


@pytest.mark.parametrize("stride", [1, 2])
def test_the_one_product_gives_what_the_quantized_model_means(stride):
    file = lower("quantize", block(stride, inner=5))
    assert is_joined(file, "--target=sm_90a")
    assert not is_joined(file, "--target=sm_90a", "--route=-merge-branches=off")
    assert error(file, file) < 2e-3


def test_one_filter_with_another_scale_keeps_the_layers_apart():
    model = onnx.load(lower("quantize", block()))
    [scales] = [tensor for tensor in model.graph.initializer if tensor.name[0] == "v" and tensor.name.endswith("scale")]
    changed = numpy_helper.to_array(scales).copy()
    changed[-1] *= 2
    scales.CopyFrom(numpy_helper.from_array(changed, scales.name))
    file = save_model(model, "changed.onnx")
    assert not is_joined(file)
    assert error(file, file) < 2e-3


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, ["--nodes-to-exclude=^b$"]),
        ({}, ["--asymmetric"]),
        ({"more": "z = Neg(r)", "outputs": ", float[N,48,H,W] z"}, []),
        ({"more": "z = Neg(a)", "outputs": ", float[N,96,H,W] z"}, []),
    ],
)
def test_layers_that_cannot_be_tied_keep_their_own_scales(shape, options):
    model = block(**shape)
    engine = lower("build", model, *options)
    assert not is_joined(engine)
    assert error(engine, model) < 0.025


@unsanitized
def test_a_refit_ties_them_again_without_a_compiler():
    lower("build", block(), "--target=sm_90a")
    model, without = block(inner=7, main=0.3), {"KILN_NVRTC": "/no/such/library", "KILN_CACHE_DIR": ""}
    arguments = ["out.kiln", "--from", save_model(model, "new.onnx"), "--data=data", "--device=cpu", "-o", "new.kiln"]
    assert not json.loads(kiln("refit", *arguments, "--json", env=without).stdout)["has_new_kernels"]
    assert is_joined("new.kiln")
    assert error("new.kiln", model) < 0.025


def test_tying_loses_no_accuracy(tmp_path):
    """A recipe of the user's gets no tied scales."""
    model = block()
    rules = {"*input_quantizer": {"num_bits": 8}, "*weight_quantizer": {"num_bits": 8, "axis": 0}}
    (tmp_path / "recipe.json").write_text(json.dumps({"quant_cfg": rules | {"y.*": {"enable": False}}}))
    apart = error(lower("build", model, "--recipe=recipe.json", "--calibrator=max"), model)
    assert not is_joined("out.kiln")
    assert error(lower("build", model, "--calibrator=max"), model) < 1.1 * apart
