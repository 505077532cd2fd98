"""Trained models from Hugging Face that need random or fused operators, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

from kit import assert_close, floats, ints, kiln_json, referee, run, run_batches, save_batches


def sentences(length):
    words = np.random.default_rng(length).integers(1000, 20000, (2, length))
    mask = (np.arange(length) < ints(length, length // 2)[:, None]).astype(np.int64)
    return {"input_ids": words, "attention_mask": mask, "token_type_ids": np.zeros_like(words)}


def at_the_extended_level(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def by_the_transformers_optimizer(source, target):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(source, "bert", num_heads=12, hidden_size=384).save_model_to_file(str(target))


@pytest.mark.parametrize(
    ("optimize", "fused"), [(at_the_extended_level, "BiasGelu"), (by_the_transformers_optimizer, "Attention")]
)
def test_minilm_after_an_optimizer(optimize, fused, tmp_path):
    model = tmp_path / "fused.onnx"
    optimize(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), model)
    assert fused in {node.op_type for node in onnx.load(model).graph.node}
    batches = [sentences(9), sentences(32)]
    for actual, batch in zip(run_batches(model, batches), batches, strict=True):
        assert_close(actual, referee(model, batch))
    data = save_batches(batches, tmp_path / "data")
    report = kiln_json("build", model, "--precision=fp16", "--data", data, "-o", tmp_path / "half.kiln")
    assert report["check"]["passed"]


def test_a_piper_voice():
    model = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = ints([1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 3, 0, 35, 0, 120, 0, 62, 0, 24, 0, 17, 0, 2])
    inputs = {"input": phonemes, "input_lengths": ints(phonemes.size), "scales": floats(0, 1, 0)}
    assert_close(run(model, inputs), referee(model, inputs), 1e-3)
    first, second = run_batches(model, [inputs | {"scales": floats(0.667, 1, 0.8)}] * 2)
    assert np.isfinite(first["output"]).all()
    assert not np.array_equal(first["output"], second["output"])
