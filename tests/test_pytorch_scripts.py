"""Scripts that were written for ModelOpt, Torch-TensorRT, AITune and Hugging Face's pipelines."""

import dataclasses
import inspect
import logging
import types

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import kiln
from kiln.pytorch.keywords import translate
from kit import DEVICE, FIXTURES
from torch_kit import ROWS, error, mlp, places, randn, seeded  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")


class TensorQuantizer(nn.Module):
    """What kiln reads of ModelOpt's class, and its arithmetic. tests/slow has the real one."""

    __module__ = "modelopt.torch.quantization"
    is_enabled = _if_quant = fake_quant = True
    unsigned = narrow_range = False
    block_sizes = None

    def __init__(self, num_bits, amax, pre_quant_scale=None):
        super().__init__()
        self.num_bits = num_bits
        self.register_buffer("_amax", amax)
        self.register_buffer("pre_quant_scale", pre_quant_scale)

    def forward(self, x):
        x = x if self.pre_quant_scale is None else x * self.pre_quant_scale
        scale = self._amax / (127 if self.num_bits == 8 else 448)
        if self.num_bits == 8:
            return (x / scale).round().clamp(-128, 127) * scale
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


class QuantLinear(nn.Linear):
    def __init__(self, num_bits):
        super().__init__(32, 32)
        self.input_quantizer = TensorQuantizer(num_bits, torch.tensor(2.0), torch.rand(32) + 0.5)
        self.weight_quantizer = TensorQuantizer(num_bits, self.weight.abs().amax(1, keepdim=True))

    def forward(self, x):
        return nn.functional.linear(self.input_quantizer(x), self.weight_quantizer(self.weight), self.bias)


@pytest.mark.parametrize(
    ("num_bits", "types", "kind", "limit"),
    [(8, {torch.int8}, "int8", 1e-5), ((4, 3), {torch.float8_e4m3fn, torch.half}, "fp8", 2e-3)],
)
def test_modelopts_quantizers_become_one_engine_with_their_scales(num_bits, types, kind, limit):
    module, x = QuantLinear(num_bits).to(DEVICE), randn(16, 32)
    compiled, kernels = kiln.compile(module, ROWS, enabled_precisions=types), []
    assert places(compiled) == ["kiln"]
    assert error(compiled(x), module(x)) < limit
    compiled.enable_profiling(kernels.append)
    compiled(x)
    assert [kernel.precision for kernel in kernels if kernel.kind == "matmul"] == [kind]
    assert "forward" not in vars(module.input_quantizer)
    with pytest.raises(ValueError, match="quantized already"):
        kiln.compile(module, x, precision="int8")


@dataclasses.dataclass
class AITunesConfig:
    precision: str = "int8"
    calibration_method: str = "entropy"
    use_model_opt_post_processing: bool = False


@pytest.mark.parametrize(
    ("keywords", "options"),
    [
        ({"enabled_precisions": {torch.float32}, "use_python_runtime": True, "workspace_size": 1 << 22}, {}),
        ({"enabled_precisions": {torch.float32, torch.half}}, {"precision": "fp16"}),
        ({"enabled_precisions": ["dtype.f16"], "use_explicit_typing": True}, {}),
        ({"enabled_precisions": {torch.half, torch.int8}, "samples": [1]}, {"precision": "int8", "data": [1]}),
        ({"enable_autocast": True, "autocast_low_precision_type": torch.bfloat16}, {"precision": "bf16"}),
        ({"disable_tf32": False, "debug": True}, {"precision": "tf32", "log_level": "debug"}),
        ({"device": types.SimpleNamespace(gpu_id=1), "immutable_weights": True}, {"device": "cuda:1"}),
        ({"quantization_config": AITunesConfig()}, {"precision": "int8", "calibrator": "entropy"}),
        ({"quantization_config": "FP8_DEFAULT_CFG"}, {"recipe": "FP8_DEFAULT_CFG"}),
    ],
)
def test_the_peers_keywords_become_options(keywords, options):
    assert translate(keywords) == options


@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"ir": "torchscript"}, '"dynamo" or no ir'),
        ({"enabled_precisions": {torch.int8}}, 'write precision="int8", data='),
        ({"enabled_precisions": {torch.float64}}, "precision is fp32"),
        ({"immutable_weights": False}, 'backend="kiln"'),
        ({"torch_executed_modules": ["a"]}, "torch_executed_ops"),
        ({"log_level": "loud"}, "error, warning, info or debug"),
    ],
)
def test_a_keyword_that_cannot_work_says_what_to_write(keywords, advice):
    with pytest.raises(kiln.UsageError, match=advice):
        kiln.compile(mlp(), ROWS, **keywords)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x, gain):
        return self.layer(x).tanh() * gain


def test_samples_validation_and_timing(caplog):
    module, x = Scaled().to(DEVICE), randn(16, 32)
    samples = [((randn(16, 32),), {"gain": randn(16, 32)}) for _ in range(2)]
    keywords = {"ir": "dynamo", "use_python_runtime": False, "log_level": logging.ERROR, "precision": "int8"}
    compiled = kiln.compile(module, [x, x], samples=samples, validate=[(randn(16, 32), x)] * 5, **keywords)
    [partition] = compiled.report["partitions"]
    assert 5 in [partition[name]["batches"] for name in ("check", "validation") if name in partition]
    assert ("use_python_runtime" in caplog.text, logging.getLogger("kiln").level) == (True, logging.NOTSET)
    assert 1e-5 < error(compiled(x, x), module(x, x)) < 0.05
    mixed = kiln.compile(torch.export.export(module, (x, x + 1)), torch_executed_ops={"aten.tanh"}, min_block_size=1)
    assert places(mixed) == ["kiln", "pytorch", "kiln"]
    for each, data in ((compiled, None), (compiled, samples), (mixed, None), (mixed, samples)):
        timing = kiln.bench(each, data=data, warm_up=0, duration=0, iterations=3)
        assert list(timing["shapes"].values()) == [[16, 32]] * 2
        assert timing["runs"] >= 3 and timing["latency_ms"]["median"] > 0


def test_aitunes_keywords_for_files_and_a_recipe_that_is_a_pydantic_model(tmp_path):
    samples = [((row[None],), {}) for row in np.random.default_rng(0).normal(size=(16, 32, 1, 1)).astype(np.float32)]
    recipe = types.SimpleNamespace(model_dump=lambda: {"quantize": kiln.load_recipe("INT8_DEFAULT_CFG")})
    for how in ({"config": AITunesConfig()}, {"recipe": recipe}):
        reports = []
        kiln.quantize(FIXTURES / "small.onnx", tmp_path / "a.onnx", samples=samples, on_report=reports.append, **how)
        assert "int8" in reports[0]["product_types"]


def test_t5_generates_with_a_compiled_encoder(tmp_path):
    sizes = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=5.0)
    model = transformers.T5ForConditionalGeneration(config).eval().to(DEVICE)
    ids, encoder = torch.randint(2, 99, (2, 7)).to(DEVICE), model.encoder
    padded = {"input_ids": ids, "attention_mask": (torch.arange(7) < torch.tensor([[7], [4]])).long().to(DEVICE)}

    def generate():
        how = {"max_new_tokens": 4, "output_scores": True, "return_dict_in_generate": True}
        return [torch.stack(model.generate(**given, **how).scores) for given in (padded, {"input_ids": ids[:1, :5]})]

    tokens = kiln.Input(min_shape=(1, 2), opt_shape=(2, 8), max_shape=(4, 16), dtype=torch.int64)
    expected, compiled = generate(), kiln.compile(encoder, dict.fromkeys(padded, tokens))
    for model.encoder in (compiled, kiln.load_module(compiled.save(tmp_path / "encoder.pt"))):
        assert max(map(error, generate(), expected)) < 1e-4
        new = model.to(DEVICE).encoder
        for name in ("config", "main_input_name", "device", "dtype"):
            assert getattr(new, name) == getattr(encoder, name)
        assert list(inspect.signature(new.forward).parameters) == list(inspect.signature(encoder.forward).parameters)
        assert (new.get_input_embeddings().num_embeddings, len(new.block), new.can_generate()) == (99, 1, False)
        assert (type(new(**padded)), type(new(**padded, return_dict=False))) == (type(encoder(**padded)), tuple)
    with pytest.raises(ValueError, match="give output_hidden_states=True"):
        compiled(**padded, output_hidden_states=True)
    with pytest.raises(ValueError, match="only as a whole"):
        compiled.embed_tokens(ids)
    with pytest.raises(ValueError, match="before compiling"):
        compiled.half()
    assert not hasattr(compiled, "save_pretrained")
