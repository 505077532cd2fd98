"""Each kernel's family, tactic and launch, for the benchmarks' networks and for blocks that other networks have.

A change to the record is a change in speed. Read the difference, and accept a gain with KILN_TEST_RECORD=1.
"""

import os
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from benchmarks import architectures
from examples import vit
from kit import ROOT, floats, gaussian, ints, kiln, kiln_json, make_model, save_model

TARGETS = ["sm_90a", "sm_86"]


def kernel_line(kernel):
    launch = "{blocks} x {threads}, {shared_bytes} B".format(**kernel["launch"])
    shape = "x".join(map(str, kernel["shape"]))
    return f"{kernel['kind']} {kernel['precision']} {shape}: {kernel['family']} {kernel['tactic']}; {launch}"


def describe(title, model, *options):
    lines = []
    for target in TARGETS:
        kernels = kiln_json("inspect", model, "--target", target, *options)["kernels"]
        lines += [f"# {title} on {target}: {len(kernels)} kernels"]
        lines += [f"{count:3} {line}" for line, count in Counter(map(kernel_line, kernels)).items()]
    return "\n".join(lines) + "\n"


def assert_recorded(name, text):
    path = ROOT / "tests" / "record" / f"{name}.txt"
    if os.environ.get("KILN_TEST_RECORD"):
        path.write_text(text)
    assert text == path.read_text()


# ---- The benchmarks' networks. Two layers of a transformer have all of its kernels. ----


def vit_large():
    return vit.untrained(
        "eager", "gelu_fast", width=1024, layers=2, heads=16, image_size=224, patch_size=16, labels=1000
    )


class Bert(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, vocab_size=100))

    def forward(self, x):
        return self.bert(input_ids=x).to_tuple()


def dinov2_base():
    return transformers.Dinov2Model(transformers.Dinov2Config(num_hidden_layers=2))


IMAGE, SMALL_IMAGE = (3, 224, 224), (3, 64, 64)
NETWORKS = {  # the shape of a sample, that of one to calibrate on, and the batches of each precision
    "vit-l": (vit_large, IMAGE, IMAGE, {"fp8": [128, 1], "fp16": [128, 1]}),
    "yolox-l": (architectures.Yolox, (3, 640, 640), SMALL_IMAGE, {"int8": [32, 1], "fp16": [32]}),
    "resnet-50": (architectures.resnet50, IMAGE, SMALL_IMAGE, {"int8": [128, 1], "fp16": [128]}),
    "bert-base": (Bert, (128,), (128,), {"fp16": [64, 1]}),
    "resnext-50": (lambda: architectures.resnet50(groups=32), IMAGE, SMALL_IMAGE, {"fp16": [33]}),
    "mobilenet-v2": (architectures.mobilenet_v2, IMAGE, SMALL_IMAGE, {"fp16": [33]}),
    "dinov2-b": (dinov2_base, IMAGE, IMAGE, {"fp16": [7]}),
}


@torch.no_grad()
def export(make, sample, is_any_size, path):
    torch.manual_seed(0)
    model = make().eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # a bias of zeros, or a scale of ones, would be dropped
            parameter += 0.02 * torch.randn_like(parameter)
    x = torch.rand(2, *sample) if len(sample) > 1 else torch.randint(100, (2, *sample))
    if is_any_size:
        architectures.normalised(model, x)
    axes = {0: "batch", 2: "height", 3: "width"} if is_any_size else {0: "batch"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamic_axes={"x": axes}, dynamo=False)
    np.save(path.with_suffix(".npy"), x.numpy())


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_keeps_its_kernels(name, tmp_path):
    make, sample, small_sample, precisions = NETWORKS[name]
    model, engine, text = tmp_path / "model.onnx", tmp_path / "model.kiln", ""
    export(make, small_sample, small_sample != sample, model)
    for precision, batches in precisions.items():
        lowering = ["--precision", precision, "--data", model.with_suffix(".npy"), "--max-error", "none"]
        kiln("build", model, *lowering, "--device", "cpu", "-o", engine)
        for batch in batches:
            text += describe(f"{precision} at {batch}", engine, "--shapes", "x".join(map(str, (batch, *sample))))
    assert "plain" not in text
    assert_recorded(name, text)


# ---- Blocks ----


def halves(*shape):
    return gaussian(*shape, scale=0.05).astype(np.float16)


def group_norm():
    text = """(float16[8,128,64,64] x) => (float16[8,128,64,64] y) {
        a = Conv<pads=[1,1,1,1]>(x, w)  n = GroupNormalization<num_groups=32>(a, gain, bias)
        s = Sigmoid(n)  m = Mul(n, s)  y = Conv<pads=[1,1,1,1]>(m, w) }"""
    return make_model(text, {"w": halves(128, 128, 3, 3), "gain": 1 + halves(128), "bias": halves(128)}, opset=21)


def attention(queries, keys, size, heads=32, key_heads=32, kind="float16", attributes=""):
    q, k = f"{kind}[1,{heads},{queries},{size}]", f"{kind}[1,{key_heads},{keys},{size}]"
    return make_model(f"({q} q, {k} k, {k} v) => ({q} y) {{ y = Attention{attributes}(q, k, v) }}", opset=23)


def four_bit_weights():
    text = """(float16[1,2048] x) => (float16[1,2048] y) {
        codes = Cast<to=22>(bytes)  w = DequantizeLinear<axis=0, block_size=32>(codes, scales)  y = MatMul(x, w) }"""
    weights = {"bytes": gaussian(2048, 2048, scale=3).clip(-8, 7).astype(np.int8), "scales": halves(64, 2048)}
    return make_model(text, weights, opset=21)


def top_k():
    text = "(float16[1,672000] x) => (float16[1,300] y, int64[1,300] at) { y, at = TopK(x, k) }"
    return make_model(text, {"k": ints(300)})


def flow_update():
    """What RAFT repeats: look the correlations up around each pixel, and take a step of a convolutional GRU."""
    text = """(float16[2576,1,46,56] volume, float16[2576,7,7,2] grid, float16[1,96,46,56] h)
        => (float16[1,96,46,56] y) {
        near = GridSample<align_corners=1>(volume, grid)  rows = Reshape(near, pixels)
        c = Transpose<perm=[0,3,1,2]>(rows)
        hx = Concat<axis=1>(h, c)  a = Conv<pads=[1,1,1,1]>(hx, wz)  z = Sigmoid(a)
        b = Conv<pads=[1,1,1,1]>(hx, wq)  q = Tanh(b)  d = Sub(q, h)  step = Mul(z, d)  y = Add(h, step) }"""
    return make_model(
        text, {"pixels": ints(1, 46, 56, 49), "wz": halves(96, 145, 3, 3), "wq": 2 * halves(96, 145, 3, 3)}
    )


def transposition():
    text = """(float[8,256,4096] x) => (float16[8,4096,256] y) {
        s = Mul(x, two)  t = Transpose<perm=[0,2,1]>(s)  y = Cast<to=10>(t) }"""
    return make_model(text, {"two": floats(2)})


BLOCKS = {
    "GroupNorm and SiLU between convolutions": (group_norm, []),
    "causal attention over 4096 tokens": (lambda: attention(4096, 4096, 128, attributes="<is_causal=1>"), []),
    "a decoding step, 32 heads on 8": (lambda: attention(1, 4096, 128, key_heads=8), []),
    "heads of 36": (lambda: attention(1024, 1024, 36), []),
    "heads of 256": (lambda: attention(1024, 1024, 256), []),
    "attention in TF32": (lambda: attention(1024, 1024, 64, kind="float"), ["--route=-tf32=on"]),
    "weights in 4 bits": (four_bit_weights, []),
    "TopK 300 of 672000": (top_k, []),
    "an update of optical flow": (flow_update, []),
    "a transposition": (transposition, []),
}


def test_the_blocks_keep_their_kernels(tmp_path):
    path = tmp_path / "block.onnx"
    parts = [describe(title, save_model(make(), path), *options) for title, (make, options) in BLOCKS.items()]
    assert_recorded("blocks", "".join(parts))
