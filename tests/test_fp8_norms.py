"""LayerNorms that FP8 layers absorb on Hopper."""

import numpy as np
import pytest

from kit import gaussian, kiln, kiln_json, make_model, referee, rel, run, save_batches, save_model

WIDTH = 128
TEXT = """(float[N,T,128] x) => (float[N,T,128] y{outputs}) {{
    p = MatMul(x, w)  s = Add(p, x)  n = LayerNormalization<epsilon=1e-12>(s, gain, bias)
    a = MatMul(n, u)  b = Add(a, shift)  c = Tanh(b)  d = MatMul(n, v)  y = Mul(c, d) }}"""


def block(seed=0, outputs=""):
    weights = {name: gaussian(WIDTH, WIDTH, scale=0.06, seed=seed + i) for i, name in enumerate("wuv")}
    vectors = {name: gaussian(WIDTH, scale=0.3, seed=seed + i) for i, name in enumerate(["gain", "bias", "shift"])}
    return make_model(TEXT.format(outputs=outputs), weights | vectors | {"gain": vectors["gain"] + 1})


def tokens(seed=99, count=40):
    """As in a trained model, some rows are far larger than others."""
    return gaussian(2, count, WIDTH, seed=seed) * np.geomspace(0.2, 4, count, dtype=np.float32)[:, None]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def build(tmp_path):
    def built(*options, model=None, change=lambda x: x, target="sm_90a", name="model.kiln"):
        batches = [{"x": change(tokens(seed))} for seed in range(8)]
        data = tmp_path / "data" if (tmp_path / "data").exists() else save_batches(batches, tmp_path / "data")
        source = save_model(model or block(), "model.onnx")
        kiln("build", source, "--precision=fp8", "--data", data, "--target", target, *options, "-o", name)
        return kiln_json("inspect", name, "--target", target)

    return built


def is_folded(plan):
    return "LayerNormalization" not in plan["operators"]


def error_on(x, engine="model.kiln", model=None):
    return rel(run(engine, {"x": x})["y"], referee(model or block(), {"x": x})["y"])


@pytest.mark.parametrize("rest", ["fp16", "bf16", "fp32"])
def test_a_folded_norm_costs_no_accuracy(rest, build):
    assert is_folded(build(f"--rest={rest}"))
    assert not is_folded(build(f"--rest={rest}", "--route=-fold-norms=off", name="apart.kiln"))
    assert error_on(tokens()) < 1.1 * error_on(tokens(), "apart.kiln") < 0.08


def test_the_product_before_it_stores_the_operand_and_the_moments(build):
    assert [kernel["kind"] for kernel in build()["kernels"] if kernel["kind"] != "map"] == ["matmul"] * 3


@pytest.mark.parametrize("count", [1, 7, 300])
def test_other_lengths_are_right(count, build):
    assert is_folded(build("--min-shapes=x:1x1x128", "--opt-shapes=x:2x40x128", "--max-shapes=x:2x300x128"))
    assert error_on(tokens(count=count)) < 0.08


@pytest.mark.parametrize("factor", [0, 0.1, 4])
def test_rows_may_be_fainter_or_louder_than_any_that_calibrated(factor, build):
    """The first layer has no such room, so it stays in float."""
    assert is_folded(build("--nodes-to-exclude=p"))
    assert error_on(tokens() * np.float32(factor)) < 0.08


def test_rows_of_padding_do_not_count_as_faint(build):
    assert is_folded(build(change=lambda x: x * (np.arange(40) < 30)[:, None]))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + np.float32(3),
        lambda x: x * np.geomspace(1e-3, 1, 40, dtype=np.float32)[:, None],
        lambda x: x[:, :8],
    ],
    ids=["large means", "a wide spread", "few rows"],
)
def test_data_that_it_does_not_suit_keeps_the_norm(change, build):
    assert not is_folded(build("--nodes-to-exclude=p", change=change))
    assert error_on(change(tokens())) < 0.08


@pytest.mark.parametrize("option", ["--recipe=FP8_DEFAULT_CFG", "--nodes-to-exclude=d", "--recover"])
def test_quantizers_that_were_asked_for_stay_where_they_are(option, build):
    assert not is_folded(build(option))


def test_a_norm_that_others_read_stays(build):
    assert not is_folded(build(model=block(outputs=", float[N,T,128] n")))


def test_other_gpus_gain_nothing_by_it(build):
    assert not is_folded(build(target="sm_89"))


@pytest.mark.parametrize("route", ["on", "off"])
def test_a_refit_folds_the_same_norms(route, build):
    before = build(f"--route=-fold-norms={route}")
    kiln("refit", "model.kiln", "--from", save_model(block(7), "new.onnx"), "--data=data", "-o", "new.kiln")
    assert kiln_json("inspect", "new.kiln", "--target=sm_90a")["operators"] == before["operators"]
    assert error_on(tokens(), "new.kiln", block(7)) < 0.08
