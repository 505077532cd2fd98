"""ONNX Runtime's fused operators, against ONNX Runtime. Those that it lacks on the CPU go against PyTorch."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from kit import assert_close, gaussian, ints, kiln, referee, refusal, rel, run, save_batches, save_model
from lone_nodes import Unranked, Weight, lone_node, weights

BATCH, LENGTH, HEADS, SIZE = 2, 5, 4, 16
WIDTH = HEADS * SIZE


def assert_matches(*arguments, limit=1e-5, **attributes):
    model, inputs = lone_node(*arguments, **attributes)
    assert_close(run(model, inputs), referee(model, inputs), limit)


def result(*arguments, **attributes):
    return run(*lone_node(*arguments, **attributes))


def int32(*values):
    return np.array(values, np.int32)


def flags(*shape):
    return (gaussian(*shape) > -0.5).astype(np.int32)


def codes(dtype, *shape):
    return (gaussian(*shape, scale=20) + 128 * (dtype == np.uint8)).astype(dtype)


X, OTHER = gaussian(BATCH, LENGTH, WIDTH), gaussian(BATCH, LENGTH, WIDTH, seed=1)
GAMMA, BETA, BIAS = (weights(WIDTH, seed=seed) for seed in range(3))
IMAGE = gaussian(2, 6, 7, 8)


# ---- Layers ----


@pytest.mark.parametrize(
    ("operator", "operands", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, BIAS], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, BIAS], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
        ("ScaledSiLU", [X], {"alpha": 0.3}),
        ("ScaledSiLU", [X, np.array(2, np.float32)], {"alpha": 0.3}),
        ("GatedAdd", [X, OTHER, gaussian(BATCH, LENGTH, 1)], {}),
        ("Trilu", [X, np.array(1)], {"upper": 0}),
        ("GridSample", [IMAGE, gaussian(2, 3, 3, 2)], {"mode": "bicubic", "padding_mode": "border"}),
    ],
)
def test_simple_layers(operator, operands, attributes):
    assert_matches(operator, operands, **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("Sigmoid", []),
        ("LeakyRelu", [0.3]),
        ("Clip", [-0.1, 0.4]),
        ("HardSigmoid", [0.4, 0.1]),
    ],
)
def test_convolutions_and_products_with_an_activation(activation, parameters):
    listed = {"activation_params": parameters} if parameters else {}
    operands = [IMAGE, weights(4, 3, 3, 3), weights(4), gaussian(2, 4, 4, 8)]
    assert_matches("FusedConv", operands, activation=activation, group=2, pads=[1] * 4, strides=[2, 1], **listed)
    if activation != "Clip":
        named = dict(zip(["activation_alpha", "activation_beta"], parameters, strict=False))
        operands = [X[0], weights(7, WIDTH), weights(7)]
        assert_matches("FusedGemm", operands, activation=activation, transB=1, alpha=0.5, beta=2.0, **named)


@pytest.mark.parametrize("kind", [np.asarray, Unranked, Weight])
def test_every_transposition_of_a_product(kind):
    cube = gaussian(3, 3, 3, 3)
    for settings in itertools.product((0, 1), repeat=2):
        for side in "AB":
            attributes = dict(zip(["trans" + side, "transBatch" + side], settings, strict=True))
            assert_matches(
                "FusedMatMul",
                [Unranked(cube) if kind is Unranked else cube, kind(cube[::-1].copy())],
                alpha=0.7,
                **attributes,
            )


def test_products_of_quantized_weights():
    columns = [Weight(codes(np.int8, WIDTH, 6)), Weight(np.abs(gaussian(6)))]
    assert_matches("DynamicQuantizeMatMul", [X, *columns, None, weights(6)])
    operands = [codes(np.uint8, 3, WIDTH), columns[0], np.array(0.1, np.float32), columns[1], np.array(120, np.uint8)]
    assert_matches("MatMulIntegerToFloat", [*operands, Weight(codes(np.int8, 6)), weights(6)])


@pytest.mark.parametrize("kind", [2, 4, 8, "int4", "uint4"])
def test_embeddings_in_blocks(kind):
    bits, rows = kind if isinstance(kind, int) else 4, ints([7, 0, -1])
    table, zero_points = codes(np.uint8, 9, 48 * bits // 8), codes(np.uint8, 9, -(-3 * bits // 8))
    if isinstance(kind, str):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind.upper()))
        table, zero_points = ((codes(np.int8, 9, width) % 16 - 8 * (kind == "int4")).astype(dtype) for width in (48, 3))
    for given in ([], [Weight(zero_points)]):
        assert_matches(
            "GatherBlockQuantized", [Weight(table), rows, weights(9, 3), *given], opset=21, bits=bits, block_size=16
        )


def test_layers_that_onnx_runtime_has_only_on_gpus():
    x, other, bias, f = torch.tensor(X), torch.tensor(OTHER), torch.tensor(BIAS.array), torch.nn.functional
    left, right = (x + bias).chunk(2, -1)
    square, filters, scores = weights(WIDTH, WIDTH), weights(4, 3, 2, 8), gaussian(2, 3, 4, 5)
    as_planes = [torch.tensor(array).permute(0, 3, 1, 2) for array in (IMAGE, filters.array)]
    gate, up = (half.clamp(max=0.5) for half in x.chunk(2, -1))
    cases = [
        (result("BiasAdd", [X, BIAS, OTHER]), x + bias + other),
        (result("BiasSplitGelu", [X, BIAS]), left * f.gelu(right)),
        (result("GemmFastGelu", [X, square, BIAS]), f.gelu(x @ torch.tensor(square.array) + bias, approximate="tanh")),
        (result("NhwcConv", [IMAGE, filters], strides=[1, 2]), f.conv2d(*as_planes, stride=(1, 2)).permute(0, 2, 3, 1)),
        (
            result("SwiGLU", [X], limit=0.5, activation_alpha=2.0, activation_beta=1.0),
            gate * (2 * gate).sigmoid() * (up.clamp(min=-0.5) + 1),
        ),
    ]
    for is_inner, mask in enumerate([gaussian(1, 1, 4, 5), gaussian(2, 1, 1, 5)]):
        actual = result("BiasSoftmax", [scores, mask], axis=3, is_inner_broadcast=is_inner)
        cases.append((actual, torch.tensor(scores + mask).softmax(-1)))
    for actual, expected in cases:
        assert_close(actual, {"y0": expected.numpy()}, 1e-5)


# ---- Norms ----


def test_norms_after_a_sum():
    assert_matches("SkipLayerNormalization", [X, OTHER, GAMMA])
    assert_matches("SkipLayerNormalization", [X, OTHER[0], GAMMA, BETA, BIAS], [0, 3], epsilon=0.1)
    assert_matches("SkipSimplifiedLayerNormalization", [X, OTHER, GAMMA, BIAS], [0, 3], epsilon=0.1)
    assert_matches("SimplifiedLayerNormalization", [X, GAMMA], domain="", epsilon=0.1, axis=-1, stash_type=1)


def test_embeddings_with_their_norm():
    words, mask = np.abs(codes(np.int8, BATCH, LENGTH)).astype(np.int32), int32([1, 1, 1, 0, 0], [1] * 5)
    tables = [weights(128, WIDTH), weights(9, WIDTH)]
    assert_matches("EmbedLayerNormalization", [words, None, *tables, None, GAMMA, BETA], 2)
    operands = [words, words % 2, *tables, weights(2, WIDTH), GAMMA, BETA, mask]
    assert_matches("EmbedLayerNormalization", operands, 3, epsilon=0.01)
    assert_matches("EmbedLayerNormalization", [*operands, words[:1] % 9], 3)
    stored = [Weight(codes(np.uint8, *rows, WIDTH)) for rows in ([128], [9], [2], [], [])]
    scales = [Weight(np.array(0.01 * index, np.float32)) for index in range(1, 6)]
    zero_points = [Weight(np.array(120 + index, np.uint8)) for index in range(5)]
    assert_matches("QEmbedLayerNormalization", [words, words % 2, *stored, mask, *scales, *zero_points], 2)


@pytest.mark.parametrize("skip", [None, (2, 8), (2, 1, 1, 8), IMAGE.shape])
def test_group_norms(skip):
    gamma, beta, bias = (weights(8, seed=seed) for seed in range(3))
    operands, total = [IMAGE, gamma, beta], IMAGE
    if skip:
        operands += [gaussian(*skip, seed=1), bias]
        total = IMAGE + bias.array + operands[3].reshape(skip if len(skip) == 4 else (2, 1, 1, 8))
    planes = torch.tensor(total).permute(0, 3, 1, 2)
    normed = torch.nn.functional.group_norm(planes, 2, torch.tensor(gamma.array), torch.tensor(beta.array), 0.01)
    expected = {"y0": torch.nn.functional.silu(normed).permute(0, 2, 3, 1).numpy()} | ({"y1": total} if skip else {})
    operator = "SkipGroupNorm" if skip else "GroupNorm"
    assert_close(result(operator, operands, len(expected), groups=2, activation=1, epsilon=0.01), expected, 1e-5)
    if not skip:
        actual = result(operator, [planes.numpy(), gamma, beta], groups=2, activation=0, epsilon=0.01, channels_last=0)
        assert_close(actual, {"y0": normed.numpy()}, 1e-5)


# ---- Attention ----

PROJECTION = [weights(WIDTH, 3 * WIDTH), weights(3 * WIDTH)]
MASKS = {
    "lengths": int32(5, 2),
    "ends and starts": int32(5, 4, 2, 0),
    "flags": flags(BATCH, LENGTH),
    "flags for each query": flags(BATCH, LENGTH, LENGTH),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kind", [np.asarray, Unranked])
def test_attention_under_every_mask(mask, kind):
    assert_matches("Attention", [X, *PROJECTION, kind(MASKS[mask])], num_heads=HEADS)
    assert_matches("Attention", [X, *PROJECTION, kind(MASKS[mask])], num_heads=HEADS, mask_filter_value=-1.0, scale=0.1)


def test_attention_with_a_past_or_a_bias():
    past = gaussian(2, BATCH, HEADS, 3, SIZE)
    assert_matches("Attention", [X, *PROJECTION], 2, num_heads=HEADS, unidirectional=1)
    assert_matches("Attention", [X, *PROJECTION, int32(8, 6), past], 2, num_heads=HEADS, unidirectional=1)
    assert_matches("Attention", [X[:, :1], *PROJECTION, flags(BATCH, 4), past], 2, num_heads=HEADS, unidirectional=1)
    uneven = [weights(WIDTH, 48), weights(48), None, None, gaussian(1, HEADS, LENGTH, LENGTH)]
    assert_matches("Attention", [X, *uneven], num_heads=HEADS, qkv_hidden_sizes=[8, 8, 32])


def test_quantized_attention():
    scales = [np.array(0.03, np.float32), Weight(np.abs(gaussian(3 * WIDTH, scale=0.01)))]
    operands = [codes(np.uint8, *X.shape), Weight(codes(np.int8, WIDTH, 3 * WIDTH)), PROJECTION[1], *scales]
    assert_matches("QAttention", [*operands, int32(5, 2), np.array(128, np.uint8)], num_heads=HEADS)


@pytest.mark.parametrize("kind", [np.asarray, Unranked])
def test_multi_head_attention(kind):
    keys, values, bias = gaussian(BATCH, 7, WIDTH), gaussian(BATCH, 7, 32), weights(2 * WIDTH + 32)
    with_heads = [gaussian(BATCH, HEADS, 3, SIZE, seed=seed) for seed in range(2)]
    cross = [kind(keys), kind(values), bias]
    assert_matches("MultiHeadAttention", [X, *cross, int32(7, 3), gaussian(BATCH, HEADS, 5, 7)], num_heads=HEADS)
    assert_matches("MultiHeadAttention", [X[:, :1], *cross], num_heads=HEADS, unidirectional=1)
    assert_matches("MultiHeadAttention", [X, *map(kind, with_heads), PROJECTION[1]], num_heads=HEADS, scale=0.5)
    operands = [X, kind(OTHER), kind(X), None, flags(BATCH, 8) | (np.arange(8) == 0), None, *with_heads]
    assert_matches("MultiHeadAttention", operands, 3, num_heads=HEADS, unidirectional=1)
    model, inputs = lone_node("MultiHeadAttention", operands, 4, num_heads=HEADS)
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_close(run(model, inputs), referee(model, inputs), 1e-5)


def test_packed_heads_are_the_same_as_separate_ones():
    packed = gaussian(BATCH, LENGTH, HEADS, 3, SIZE)
    q, k, v = (packed[:, :, :, index].reshape(X.shape) for index in range(3))
    expected = referee(*lone_node("MultiHeadAttention", [q, k, v], num_heads=HEADS))
    assert_close(result("MultiHeadAttention", [packed], num_heads=HEADS), expected, 1e-5)
    assert_close(result("MultiHeadAttention", [q, packed[:, :, :, 1:]], num_heads=HEADS), expected, 1e-5)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("x", [X, X.reshape(BATCH, HEADS, LENGTH, SIZE)], ids=["joined", "apart"])
def test_rotary_embeddings(x, interleaved):
    whole, part = ([weights(16, pairs, seed=seed) for seed in range(2)] for pairs in (8, 2))
    assert_matches("RotaryEmbedding", [x, ints(3), *whole], interleaved=interleaved)
    operands = [x, np.arange(10).reshape(2, 5)[:, ::-1].copy(), *part]
    assert_matches("RotaryEmbedding", operands, interleaved=interleaved, num_heads=HEADS, rotary_embedding_dim=4)


def grouped(length, past, lengths, batch=BATCH):
    """The operands of GroupQueryAttention, for a cache with room for `past` tokens."""
    new = [gaussian(batch, length, heads * SIZE, seed=seed) for seed, heads in enumerate([HEADS, 2, 2])]
    caches = [None if past is None else gaussian(batch, 2, past, SIZE, seed=seed) for seed in range(2)]
    return [*new, *caches, int32(*lengths) - 1, np.array(max(lengths), np.int32)]


@pytest.mark.parametrize(
    "operands",
    [
        grouped(5, None, [5, 5]),
        grouped(5, 0, [5, 5]),
        grouped(1, 6, [7, 4]),
        grouped(1, 9, [7, 4]),
        grouped(3, 4, [7], 1),
    ],
    ids=["no cache", "prompt", "step", "step with room", "later prompt"],
)
def test_group_query_attention(operands):
    heads = {"num_heads": HEADS, "kv_num_heads": 2}
    tables = [weights(16, SIZE // 2, seed=seed) for seed in range(2)]
    batch, length = operands[0].shape[:2]
    packed = [np.concatenate(operands[:3], -1), None, None, *operands[3:]]
    assert_matches("GroupQueryAttention", operands, 3, **heads)
    assert_matches("GroupQueryAttention", operands, 3, **heads, causal=0, smooth_softmax=1)
    assert_matches("GroupQueryAttention", [*packed, *tables], 3, **heads, do_rotary=1, local_window_size=2, scale=0.4)
    positions = np.arange(batch * length).reshape(batch, length)[:, ::-1] + 2
    extras = [*tables, positions, gaussian(1, HEADS, length, int(operands[6])), weights(HEADS)]
    assert_matches("GroupQueryAttention", operands + extras, 3, **heads, do_rotary=1, rotary_interleaved=1, softcap=2.0)


def test_a_padded_prompt_is_right_where_it_has_tokens():
    model, inputs = lone_node("GroupQueryAttention", grouped(5, 0, [5, 3]), 3, num_heads=HEADS, kv_num_heads=2)
    actual, expected = run(model, inputs), referee(model, inputs)
    assert np.isfinite(actual["y0"]).all()
    actual["y0"][1, 3:] = expected["y0"][1, 3:] = 0
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("both_ways", [0, 1])
def test_relative_position_bias_is_t5s(both_ways):
    table, ahead = gaussian(HEADS, 32), np.arange(150) - np.arange(150)[:, None]
    count, distance = (16, np.abs(ahead)) if both_ways else (32, np.maximum(-ahead, 0))
    far = np.log(np.maximum(distance, 1) / (count / 2)) / np.log(100 / (count / 2)) * (count / 2) + count / 2
    buckets = np.where(distance < count / 2, distance, np.minimum(far.astype(int), count - 1)) + both_ways * 16 * (
        ahead > 0
    )
    operands = [Weight(table.reshape(32, HEADS)), np.array(150), np.array(150)]
    actual = result("RelativePositionBias", operands, max_distance=100, is_bidirectional=both_ways)
    assert_close(actual, {"y0": table[None][:, :, buckets]}, 0)


# ---- Whole models ----


@pytest.mark.parametrize(
    ("operands", "attributes", "words"),
    [
        ([X, *PROJECTION], {"num_heads": HEADS, "do_rotary": 1}, "do_rotary is not supported"),
        ([X, *PROJECTION], {"num_heads": HEADS, "invented": 1}, "invented is not supported"),
        ([X, *PROJECTION, flags(2, 1, 8, 8)], {"num_heads": HEADS}, "mask of rank 4"),
        ([X, *PROJECTION, None, None, None, int32(1)], {"num_heads": HEADS}, 'input 6 ("x6")'),
        ([X, *PROJECTION], {}, "num_heads"),
        ([X], {"num_heads": HEADS}, "input 1 is missing"),
    ],
)
def test_other_forms_are_refused_by_name(operands, attributes, words, tmp_path):
    model, _ = lone_node("Attention", operands, **attributes)
    message = refusal("inspect", save_model(model, tmp_path / "model.onnx"))
    assert words in message and '"lone"' in message


def test_a_model_in_fp16_keeps_its_type():
    halves = [Weight(weight.array.astype(np.float16)) for weight in PROJECTION]
    model, inputs = lone_node("Attention", [X.astype(np.float16), *halves, int32(5, 0)], num_heads=HEADS)
    expected = referee(*lone_node("Attention", [X, *PROJECTION, int32(5, 0)], num_heads=HEADS))
    assert_close(run(model, inputs), {"y0": expected["y0"].astype(np.float16)}, 0.01)


def test_expanded_attention_is_fused_and_quantized_and_written_as_standard_onnx(tmp_path):
    model, inputs = lone_node("Attention", [X, *PROJECTION, Unranked(int32(5, 2))], num_heads=HEADS)
    path, data = save_model(model, tmp_path / "model.onnx"), save_batches([inputs], tmp_path / "data")
    kiln("run", path, "--data", data, "-o", tmp_path / "out", "--debug-dir", tmp_path / "debug")
    assert any('"attention"' in plan.read_text() for plan in (tmp_path / "debug").rglob("plan.json"))
    assert "com.microsoft.Attention" in kiln("inspect", path, "--tensorrt", "--json", status=3).stdout
    kiln("quantize", path, "--data", data, "--precision", "int8", "--max-error", "none", "-o", tmp_path / "int8.onnx")
    quantized = onnx.load(tmp_path / "int8.onnx")
    assert {node.domain for node in quantized.graph.node} == {""}
    assert "QuantizeLinear" in {node.op_type for node in quantized.graph.node}
    assert_close(referee(quantized, inputs), referee(model, inputs), 0.15)


def test_a_pin_on_a_fused_operator_holds_all_of_its_parts(tmp_path):
    operands = [gaussian(BATCH, LENGTH, WIDTH), gaussian(BATCH, LENGTH, WIDTH, seed=1), weights(WIDTH), weights(WIDTH)]
    model, inputs = lone_node("SkipLayerNormalization", operands)
    files = [save_model(model, tmp_path / "m.onnx"), "--data", save_batches([inputs], tmp_path / "data")]
    errors = []
    for pins in [], ["--op-types-to-exclude", "SkipLayerNormalization"]:
        kiln("build", *files, "--precision", "fp16", *pins, "-o", tmp_path / "engine")
        errors.append(rel(run(tmp_path / "engine", inputs)["y0"], referee(model, inputs)["y0"]))
    assert errors[1] < 1e-5 < errors[0]


def test_a_model_saved_at_the_extended_level(tmp_path):
    class Mixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = torch.nn.Conv2d(6, 16, 3), torch.nn.Linear(16, 4)
            self.block = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)

        def forward(self, x):
            tokens = self.block(torch.nn.functional.silu(self.conv(x).relu()).flatten(2).transpose(1, 2))
            return self.head(tokens.mean(1)).tanh()

    torch.onnx.export(Mixed().eval(), torch.tensor(IMAGE), tmp_path / "plain.onnx", input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(tmp_path / "plain.onnx", options, providers=["CPUExecutionProvider"])
    assert {"FusedConv", "FusedGemm", "QuickGelu"} <= {
        node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node
    }
    assert_close(run(tmp_path / "fused.onnx", {"x": IMAGE}), referee(tmp_path / "plain.onnx", {"x": IMAGE}))
