"""Modules in, modules out."""

import dataclasses
import json

import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.modeling_outputs import ImageClassifierOutput

import kiln
from examples import vit
from examples.attention import Attention
from kit import DEVICE
from torch_kit import ROWS, Twisted, error, mlp, places, randn, seeded  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.dropout = mlp(), nn.Dropout()

    def forward(self, x, extra, scale=1.0, mask=None):
        y = self.dropout(self.layers(x)) * scale + extra["a"] - extra["b"][0]
        return {"y": y, "same": (y, x), "none": None, "rows": x.shape[0]}


def test_a_compiled_module_has_the_same_call_and_outputs():
    module = Structured()
    compiled = kiln.compile(module, arg_inputs=[ROWS, {"a": ROWS, "b": [randn(32)]}], kwarg_inputs={"scale": 2.0})
    assert module.training
    x, extra = randn(7, 64)[:, ::2], {"b": [randn(32)], "a": randn(7, 32)}
    expected = module.eval()(x, extra, 2.0)
    for actual in (compiled(x, extra, 2.0), compiled(scale=2.0, extra=extra, x=x, mask=None)):
        assert (list(actual), actual["none"], actual["rows"]) == (list(expected), None, 7)
        assert max(error(actual["y"], expected["y"]), *map(error, actual["same"], expected["same"])) < 1e-5
    for arguments, words in (
        ((x, extra), "constant 2.0"),
        ((x, extra, 2.0, x), "without the argument mask"),
        ((x, {"a": x}, 2.0), "compiled for the arguments"),
        ((randn(7, 31), extra, 2.0), "cannot be"),
        ((x.half(), extra, 2.0), "float16 was given"),
    ):
        with pytest.raises(ValueError, match=words):
            compiled(*arguments)


def test_a_range_that_the_module_treats_in_two_ways_is_refused():
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] < 8 else x - 1

    with pytest.raises(ValueError, match=r"cannot be \[16, 32\]"):
        kiln.compile(Branching(), ROWS)


def test_a_vit_is_calibrated_once_and_compiled_in_two_ways(tmp_path):
    model, photos = vit.seeded_small("sdpa", "gelu").half().to(DEVICE), [randn(1, 3, 32, 32).half() for _ in range(9)]
    recipe = kiln.load_recipe("huggingface/vit/ptq/fp8")
    recipe["quant_cfg"]["classifier.*"] = {"enable": False}
    quantized = kiln.quantize(model, recipe, forward_loop=lambda m: [m(pixel_values=each) for each in photos])
    x = torch.cat(photos[:5])
    assert 1e-3 < error(quantized(x).logits, model(x).logits) < 0.25
    wanted = kiln.Input(min_shape=(1, 3, 32, 32), opt_shape=(2, 3, 32, 32), max_shape=(5, 3, 32, 32), dtype=torch.half)
    for decomposes in (False, True):
        compiled = kiln.compile(quantized, [wanted], decompose_attention=decomposes)
        kernels = []
        compiled.enable_profiling(kernels.append)
        assert (type(compiled(x)), compiled.config) == (type(model(x)), model.config)
        assert any(kernel.kind == "attention" for kernel in kernels) != decomposes
        products = [kernel for kernel in kernels if kernel.kind == "matmul"]
        assert [kernel.precision for kernel in products[-2:]] == ["fp8", "fp16"]
        assert any(node.startswith("classifier/") for node in products[-1].nodes)
        compiled.disable_profiling()
        compiled.use_cuda_graph = decomposes
        assert error(compiled(pixel_values=x[:1]).logits, model(x[:1]).logits) < 0.25
    assert kiln.inspect(compiled.save_engine(tmp_path / "vit.kiln"))["inputs"][0]["name"] == "pixel_values"
    assert error(kiln.load_module(compiled.save(tmp_path / "vit.pt"))(x).logits, compiled(x).logits) == 0


def test_what_kiln_cannot_take_stays_in_pytorch(tmp_path, caplog):
    module, x = Twisted(), randn(9, 32)
    tuning = {"tune_build_routes": "-fuse=[on|off]", "tuning_cache_file": tmp_path / "sweep.jsonl"}
    data = (randn(8, 32) for _ in range(4))
    compiled = kiln.compile(module, ROWS, precision="int8", data=data, trial_time=0.01, duration=0.01, **tuning)
    assert places(compiled) == ["kiln", "pytorch", "kiln"]
    assert "tests.twist" in caplog.text
    assert sorted(map(str, tmp_path.iterdir())) == sorted(p["tuning_cache"] for p in compiled.report["partitions"][::2])
    assert 1e-5 < error(compiled(x), module(x)) < 0.02
    kinds = []
    compiled.enable_profiling(lambda kernel: kinds.append(kernel.kind))
    compiled(x[:1])
    assert kinds.count("pytorch") == 1
    with pytest.raises(kiln.UnsupportedError, match=r"tests\.twist"):
        kiln.compile(module, x, require_full_compilation=True)


def test_state_and_complex_numbers_stay_right():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(32))

        def forward(self, x):
            self.calls += 1
            return torch.fft.fft(x.sin() * self.calls).abs()

    module, twin, x = Stateful().to(DEVICE), Stateful().to(DEVICE), randn(2, 32)
    compiled = kiln.compile(module, x, min_block_size=1)
    assert "kiln" in places(compiled)
    assert max(error(compiled(x), twin(x)) for _ in range(3)) < 1e-5


def test_doubles_are_truncated_only_on_request():
    module, x = mlp().double(), randn(2, 32).double()
    assert error(kiln.compile(module, x)(x), module(x)) < 1e-12
    assert 1e-12 < error(kiln.compile(module, x, truncate_double=True)(x), module(x)) < 1e-5


def test_a_route_is_swept_read_and_pinned(tmp_path):
    module, x = Attention().eval().half().to(DEVICE), randn(1, 32, 64).half()
    assert "-attention" in [knob["option"] for knob in kiln.get_all_build_routes()["tuner_options"]]
    options = {"tune_build_routes": "-attention=[fused|decomposed]", "tuning_cache_file": tmp_path / "sweep.jsonl"}
    options |= {"accuracy_algorithm": "cos", "accuracy_threshold": 0.01, "trial_time": 0.01, "duration": 0.01}
    kiln.compile(module, [x], **options)
    kiln.compile(module, [x], tuning_continue=True, tuning_timeout_s=-1, **options)
    (cache,) = tmp_path.iterdir()
    header, *trials = map(json.loads, cache.read_text().splitlines())
    assert (header["accuracy_algorithm"], len(trials)) == ("Cosine", 2)
    pinned = kiln.compile(module, [x], build_route=trials[1]["build_route"])
    assert "-attention=decomposed" in kiln.inspect(pinned.save_engine(tmp_path / "pinned"))["route"]
    assert F.cosine_similarity(pinned(x).float().flatten(), module(x).float().flatten(), 0) > 0.999


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.SiLU(), nn.MaxPool2d(3, 1, 1))
        self.body = nn.Sequential(nn.Conv2d(32, 32, 3, padding=2, dilation=2), nn.GroupNorm(4, 32), nn.Hardswish())
        self.up = nn.Sequential(nn.ConvTranspose2d(32, 8, 4, 2, 1), nn.PReLU(8), nn.ReflectionPad2d((1, 0, 2, 0)))
        self.head = nn.Sequential(nn.Conv2d(40, 32, 1), nn.ReLU6(), nn.AvgPool2d(2, ceil_mode=True), nn.LeakyReLU())

    def forward(self, x):
        x = self.stem(x)
        a, b = (x + self.body(x)).chunk(2, 1)
        a, b = F.interpolate(a, scale_factor=2), F.interpolate(b, scale_factor=2, mode="bilinear")
        y = self.head(torch.cat([a, b, self.up(x)[..., 2:, :-1]], 1))
        return F.normalize(y.mean((2, 3))), y.amax(1)[:, ::2].log_softmax(-1)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("make", [Varied, lambda: vit.seeded_small("sdpa", "gelu", 1)])
def test_fake_quantization_is_what_kiln_builds(make, precision, tmp_path):
    model, x = make().eval().to(DEVICE), randn(4, 3, 32, 32)
    quantized = kiln.quantize(model, precision=precision, data=[x], max_error="none")
    student = kiln.fake_quantize(quantized)
    assert onnx.load(student.export(tmp_path / "a.onnx")) == onnx.load(quantized.export(tmp_path / "b.onnx"))
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert error(student(x)[0], quantized(x)[0]) < 0.3 * error(model(x)[0], quantized(x)[0])
        kiln.fine_tune(student, [x], teacher=model, learning_rate=0.01)
        built = kiln.load(kiln.build(student.export(tmp_path / "a.onnx"), tmp_path / "a.kiln"), device=DEVICE)
        for ours, theirs, before in zip(built(x).values(), student(x)[:], quantized(x)[:], strict=True):
            assert error(ours, theirs) < 0.2 * error(before, theirs)
    assert kiln.inspect(tmp_path / "a.onnx", tensorrt=True)["tensorrt"] == []


@pytest.mark.parametrize("has_slots", [False, True])
def test_dataclasses_numbers_unused_inputs_and_shapes_that_data_decides(has_slots):
    @dataclasses.dataclass(frozen=True, slots=has_slots)
    class Selection:
        values: torch.Tensor
        total: float

    class Selecting(nn.Module):
        def forward(self, x, unused):
            return [Selection(x[x > 0] * 2, x.sum().item())]

    x = randn(20)
    [actual], [expected] = kiln.compile(Selecting(), [x, x])(-x, x), Selecting()(-x, x)
    assert (error(actual.values, expected.values), actual.total) == (0, pytest.approx(expected.total, abs=1e-5))


@pytest.mark.parametrize("has_layers", [False, True])
def test_hugging_faces_outputs_are_whole_and_keywords_may_come_in_any_order(has_layers):
    class Scoring(nn.Module):
        def forward(self, x, y):
            return ImageClassifierOutput(loss=x.sum(), logits=x - y, hidden_states=(x * y,) if has_layers else None)

    x, y = randn(2, 4), randn(2, 4)
    compiled, expected = kiln.compile(Scoring(), [x, y], min_block_size=1), Scoring()(x, y)
    for actual in [compiled(x, y), compiled(x, y=y), compiled(x=x, y=y), compiled(y=y, x=x), compiled(x, y)]:
        assert (type(actual), list(actual), list(vars(actual))) == (
            type(expected),
            list(expected),
            list(vars(expected)),
        )
        assert actual.logits is actual["logits"] is actual[1]
        assert (error(actual.logits, expected.logits), actual.attentions) == (0, None)
    assert compiled(x, y).logits is not compiled(x, y).logits
    with pytest.raises(ValueError, match="takes 2 positional"):
        compiled(x, y, x)


def parts_of(value, path=""):
    """Every class, tensor and constant in it, by path."""
    if isinstance(value, (torch.Tensor, type)) or not (isinstance(value, (list, dict)) or hasattr(value, "__dict__")):
        return {path: value}
    items = enumerate(value) if isinstance(value, list) else (value if isinstance(value, dict) else vars(value)).items()
    return {path: type(value)} | {a: b for key, item in items for a, b in parts_of(item, f"{path}.{key}").items()}


def windowed_decoder():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(vocab_size=99, num_hidden_layers=1, sliding_window=4, **sizes)
    return transformers.MistralForCausalLM(config), ["input_ids"]


def encoder_and_decoder():
    config = transformers.T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config), ["input_ids", "decoder_input_ids"]


@pytest.mark.parametrize("make", [windowed_decoder, encoder_and_decoder])
def test_a_decoder_returns_its_cache_whole(make, tmp_path):
    model, names = make()
    model.eval().to(DEVICE)
    tokens = kiln.Input(min_shape=(1, 4), opt_shape=(2, 8), max_shape=(4, 16), dtype=torch.int64)
    compiled = kiln.load_module(kiln.compile(model, dict.fromkeys(names, tokens)).save(tmp_path / "decoder.pt"))
    given = {name: torch.randint(99, (3, 11)).to(DEVICE) for name in names}
    actual, expected = parts_of(compiled(**given)), parts_of(model(**given))
    assert actual.keys() == expected.keys()
    assert any(path.endswith("layers.0.keys") for path in expected)
    for path, part in expected.items():
        assert error(actual[path], part.to(DEVICE)) < 1e-4 if torch.is_tensor(part) else actual[path] == part, path


def test_an_output_that_cannot_be_made_again_is_named():
    class Lazy(nn.Module):
        def forward(self, x):
            return {"rows": (row for row in x)}

    with pytest.raises(RuntimeError, match=r"generator as \['rows'\]"):
        kiln.compile(Lazy(), [randn(2, 4)])


def test_the_report_holds_the_chosen_mix_and_names_no_file_that_is_gone():
    module, data = mlp(), [randn(4, 32)]
    [searched] = kiln.compile(module, data, precision="auto", data=data).report["partitions"]
    assert "/kiln-" not in json.dumps(searched)
    [again] = kiln.compile(module, data, precision="auto", data=data, recipe=searched["recipe"]).report["partitions"]
    assert ("mixes" in searched, "mixes" in again) == (True, False)
    assert again["product_types"] == searched["product_types"]


def test_the_examples_alone_do_not_make_eight_bit_scales():
    for inputs in [randn(1, 32)], [randn(64, 32)], ROWS:
        with pytest.raises(ValueError, match="8 bits need"):
            kiln.compile(mlp(), inputs, precision="int8")


def test_a_loader_with_labels_and_other_batch_sizes_calibrates():
    module, x = mlp(), randn(1, 32)
    loader = torch.utils.data.DataLoader([(row, 0) for row in torch.randn(20, 32, dtype=torch.float64)], 8)
    for lowered in (kiln.quantize(module, data=loader), kiln.compile(module, x, precision="int8", data=loader)):
        assert 1e-5 < error(lowered(x), module(x)) < 0.1


# ---- Streams ----

on_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="streams need a GPU")


def late(x):
    """A copy that is only right after the current stream has slept."""
    copy = torch.zeros_like(x)
    torch.cuda._sleep(10**7)
    return copy.copy_(x)


@on_a_gpu
def test_calls_keep_their_order_on_any_stream_while_tensors_move():
    module = mlp().half()
    compiled, inputs = kiln.compile(module, ROWS), randn(30, 9, 32).half()
    streams, outputs = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for number, x in enumerate(inputs):
        with torch.cuda.stream(streams[number // 2 % 3]):
            outputs.append(compiled(late(x)[number % 5 == 0 :])[-8:] + 0)
    torch.cuda.synchronize()
    assert max(map(error, outputs, module(inputs[:, 1:]))) < 0.005


@on_a_gpu
def test_another_librarys_tensors_on_the_callers_stream(tmp_path):
    cupy, module, x = pytest.importorskip("cupy"), mlp(), randn(4, 32)
    engine, stream = (
        kiln.load(kiln.compile(module, x).save_engine(tmp_path / "engine")),
        cupy.cuda.Stream(non_blocking=True),
    )
    room = cupy.zeros((4, 32), cupy.float32)
    engine.run(given := cupy.from_dlpack(late(x)), out={"output": room}, stream=stream.ptr)
    stream.synchronize()
    assert error(torch.from_dlpack(room), module(torch.from_dlpack(given))) < 1e-5


@on_a_gpu
def test_a_call_refuses_to_be_part_of_the_callers_graph():
    module, x = mlp(), randn(4, 32)
    compiled = kiln.compile(module, x)
    compiled(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        doubled = x * 2
        with pytest.raises(ValueError, match="graphs of its own"):
            compiled(doubled)
    assert error(compiled(x), module(x)) < 1e-5
