"""ModelOpt's recipes, as its YAML files and model_dump() spell them."""

import json

import numpy as np
import onnx
import pytest

from kit import gaussian, kiln, make_model, save_model

TEXT = "(float[N,64] x) => (float[N,64] y) { [first] a = MatMul(x, w)  b = Relu(a)  [second] y = MatMul(b, v) }"
PLAIN = {"quant_cfg": {"*weight_quantizer": {"num_bits": 8, "axis": 0}, "*input_quantizer": {"num_bits": 8}}}
DEFAULTS = dict.fromkeys(["effective_bits", "axis", "block_sizes", "bias", "backend", "constant_amax"])
DEFAULTS |= dict.fromkeys(["unsigned", "narrow_range", "learn_amax", "rotate", "use_constant_amax"], False)
DEFAULTS |= {"enable": True, "fake_quant": True, "type": "static", "calibrator": "max", "pass_through_bwd": True}
YAML = """\
# A comment
imports:
  reset: configs/ptq/units/base_disable_all
  stock: configs/ptq/units/default_disabled_quantizers
  int8: configs/numerics/int8
  weights: parts/weights
metadata:
  description: >-
    Two lines
    of text.
quantize:
  algorithm: {method: max}
  quant_cfg:
    - $import: reset
    - $import: weights
    - quantizer_name: '*input_quantizer'
      cfg:
        $import: int8
    - $import: stock
"""
WEIGHTS = """\
imports: {int8: configs/numerics/int8}
---
- quantizer_name: "*weight_quantizer"
  cfg: {$import: int8, axis: 0}
"""


def dumped(algorithm="max", **changes):
    def rule(name, cfg):
        return {"quantizer_name": name, "parent_class": None, "cfg": cfg, "enable": cfg is not None}

    formats = {"*weight_quantizer": {"axis": 0}, "*input_quantizer": changes}
    rules = [rule("*", None), *(rule(name, DEFAULTS | {"num_bits": 8} | own) for name, own in formats.items())]
    return {"metadata": {"recipe_type": "ptq"}, "quantize": {"quant_cfg": rules, "algorithm": algorithm}}


@pytest.fixture
def quantize(tmp_path):
    weights = {"w": gaussian(64, 64, scale=0.1), "v": gaussian(64, 64, scale=0.1, seed=1)}
    model = save_model(make_model(TEXT, weights), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", gaussian(64, 64, seed=2) * np.linspace(1, 9, 64, dtype=np.float32))

    def quantize(recipe, name="recipe.json", status=0):
        if name:
            (tmp_path / name).write_bytes(recipe if isinstance(recipe, bytes) else json.dumps(recipe).encode())
        options = ["--precision", "int8", "--data", tmp_path / "x.npy", "--recipe", tmp_path / name if name else recipe]
        done = kiln("quantize", model, *options, "-o", tmp_path / "out.onnx", status=status)
        if status:
            return done.stderr
        assert "the rule" not in done.stderr
        return onnx.load(tmp_path / "out.onnx").graph

    return quantize


def test_every_spelling_gives_the_same_model(quantize, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "weights.yml").write_text(WEIGHTS)
    expected = quantize(PLAIN)
    assert [node.op_type for node in expected.node].count("DequantizeLinear") == 4
    assert quantize(dumped()) == quantize(dumped()["quantize"]) == quantize("INT8_DEFAULT_CFG", None) == expected
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert quantize(YAML.replace("\n", "\r\n").encode(encoding), "recipe.yaml") == expected


def test_smoothquant_moves_the_inputs_ranges_into_the_weights(quantize):
    whole, half = quantize("INT8_SMOOTHQUANT_CFG", None), quantize(dumped({"method": "smoothquant", "alpha": 0.5}))
    assert quantize(dumped("smoothquant")) == whole != half
    [factors] = [onnx.numpy_helper.to_array(each) for each in whole.initializer if each.name == "x/smoothing"]
    assert factors[:8].mean() > 4 * factors[-8:].mean()


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (dumped(block_sizes={"-1": 16}), '"block_sizes" must be left out'),
        (dumped(type="dynamic"), '"type" must be static'),
        (dumped(num_bits=4), "num_bits must be"),
        (dumped(num_bit=8), '"num_bit" is not understood'),
        (dumped("awq_lite"), "its algorithm must be"),
        (b"quant_cfg: [\n", "is not YAML: line 2"),
        (b"", "must hold one YAML document"),
        (b"quant_cfg: &own [*own]", "nests too deeply"),
        (b"quant_cfg: [{$import: absent}]", "absent"),
        (b"imports: {a: parts/absent}", "parts/absent"),
        (b"imports: {a: recipe}", "imports itself"),
    ],
)
def test_what_a_recipe_cannot_say_is_named(recipe, words, quantize):
    status = 1 if isinstance(recipe, bytes) and b"import" not in recipe else 2
    assert words in quantize(recipe, "recipe.yaml", status)
