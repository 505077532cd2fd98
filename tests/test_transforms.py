"""Fourier transforms and TopK against NumPy, at lengths that take several stages."""

import numpy as np
import pytest

from kit import gaussian, ints, kiln_json, make_model, rel, run, run_batches, save_model


def as_complex(parts):
    return parts[..., 0] + 1j * parts[..., 1] if parts.shape[-1] == 2 else parts[..., 0].astype(np.float64)


# Short; a power of two; mixed factors; a small prime factor; a large one; a prime.
LENGTHS = [12, 8192, 1500, 8 * 131, 4 * 401, 1009]


@pytest.mark.parametrize(
    ("attributes", "parts", "transform"),
    [("", 2, np.fft.fft), ("<inverse=1>", 2, np.fft.ifft), ("<onesided=1>", 1, np.fft.rfft)],
)
def test_a_transform_of_any_length(attributes, parts, transform):
    model = make_model(f"(float[2,N,{parts}] x) => (float[2,M,2] y) {{ y = DFT{attributes}(x) }}")
    batches = [{"x": gaussian(2, length, parts)} for length in LENGTHS]
    for batch, actual in zip(batches, run_batches(model, batches), strict=True):
        expected = transform(as_complex(batch["x"]).astype(np.complex128 if parts == 2 else np.float64))
        assert rel(actual["y"], np.stack([expected.real, expected.imag], -1)) < 2e-6, batch["x"].shape


def test_a_padded_transform_and_its_real_inverse():
    model = make_model(
        "(float[1,900,1] x) => (float[1,2048,1] y) { s = DFT<onesided=1>(x, n)  y = DFT<onesided=1, inverse=1>(s, n) }",
        {"n": np.array(2048)},
    )
    x = gaussian(1, 900, 1)
    assert rel(run(model, {"x": x})["y"], np.pad(x, ((0, 0), (0, 1148), (0, 0)))) < 2e-6


def test_long_frames_of_a_short_time_transform():
    window = np.hanning(1200).astype(np.float32)
    model = make_model(
        "(float[2,3000,1] x) => (float[2,7,601,2] y) { y = STFT(x, hop, window) }",
        {"hop": np.array(300), "window": window},
    )
    x = gaussian(2, 3000, 1)
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0].astype(np.float64), 1200, 1)[:, ::300]
    expected = np.fft.rfft(frames * window)
    assert rel(run(model, {"x": x})["y"], np.stack([expected.real, expected.imag], -1)) < 2e-6


@pytest.mark.parametrize("length", [1 << 20, 1000003])
def test_a_long_transform_costs_far_less_than_its_square(length, tmp_path):
    model = make_model(f"(float[1,{length},2] x) => (float[1,{length},2] y) {{ y = DFT(x) }}")
    kernels = kiln_json("inspect", save_model(model, tmp_path / "dft.onnx"))["kernels"]
    assert 0 < sum(kernel["flops"] for kernel in kernels) < 400 * length * np.log2(length)


@pytest.mark.parametrize(("largest", "split"), [(0, "gpu"), (1, "gpu"), (1, "always")])
def test_top_k_keeps_the_order_of_ties_and_counts_nan_as_largest(largest, split):
    model = make_model(
        f"(float[2,N] x, int64[1] k) => (float[2,K] y, int64[2,K] at) {{ y, at = TopK<largest={largest}>(x, k) }}"
    )
    batches = []
    for length, k in ((9, 0), (9, 9), (8400, 300), (70001, 1), (70001, 2048), (70001, 5000), (20001, 20001)):
        x = np.round(gaussian(2, length, scale=8))  # with both zeros
        x[0, 3::997], x[1] = np.nan, np.sort(x[1])
        batches.append({"x": x, "k": ints(k)})
    for batch, actual in zip(batches, run_batches(model, batches, "--route", f"-split-sorts={split}"), strict=True):
        keys = np.nan_to_num(batch["x"], nan=1e9)
        expected = np.argsort(-keys if largest else keys, kind="stable")[:, : batch["k"][0]]
        np.testing.assert_array_equal(actual["at"], expected)
        np.testing.assert_array_equal(actual["y"], np.take_along_axis(batch["x"], expected, 1))
