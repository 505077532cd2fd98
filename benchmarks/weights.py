"""What 4-bit and 8-bit weights cost SmolLM2-135M, beside plain rounding: python -m benchmarks.weights FOLDER

kiln calibrates and checks on Python's language reference. ONNX Runtime then runs each file on text that kiln never saw.
"""

import argparse
import pydoc_data.topics
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnx import numpy_helper
from torch import Tensor, nn

from benchmarks.command import kiln

LENGTH, BLOCK = 256, 32
OTHER_TEXT = Path("/usr/share/common-licenses/MPL-2.0")


class Logits(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Any:
        return self.model(ids, use_cache=False).logits


def export(name: str, path: Path) -> None:
    model = Logits(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).eval()
    ids = torch.zeros(1, LENGTH, dtype=torch.int64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (ids,), path, input_names=["ids"], output_names=["logits"], verbose=False)


def passages(tokenizer: Any, text: str, count: int) -> list[Any]:
    """Evenly spread over the text, and never overlapping."""
    ids = np.array(tokenizer(" ".join(text.split()), verbose=False)["input_ids"])
    step = len(ids) // count
    assert step >= LENGTH
    return [ids[None, start : start + LENGTH] for start in range(0, count * step, step)]


def round_plainly(source: Path, quantized: Path, output: Path) -> None:
    """Gives the layers of `quantized` the nearest 4-bit codes, in the same format.

    The largest magnitude of a block becomes -8, as in ONNX Runtime's quantizer, which does better than making it 7.
    """
    floats = {tensor.name: tensor for tensor in onnx.load(source).graph.initializer}
    model = onnx.load(quantized)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in (node for node in model.graph.node if node.op_type == "DequantizeLinear"):
        codes, scales = stored[node.input[0]], stored[node.input[1]]
        weights = numpy_helper.to_array(floats[codes.name.removesuffix("/int4")])
        blocks = weights.reshape(-1, BLOCK, weights.shape[1])
        steps = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1) / -8
        nearest = np.clip(np.rint(blocks / steps), -8, 7).astype(np.int8).ravel().view(np.uint8) & 15
        codes.raw_data = (nearest[0::2] | nearest[1::2] << 4).tobytes()
        scales.raw_data = steps.tobytes()
    onnx.save(model, output)


def log_probabilities(path: Path, texts: list[Any]) -> list[Tensor]:
    """Left to itself, ONNX Runtime would round the activations of such layers to 8 bits too."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    session = onnxruntime.InferenceSession(path, options)
    return [torch.from_numpy(session.run(None, {"ids": ids})[0][0]).log_softmax(-1) for ids in texts]


def divergences(reference: list[Tensor], candidate: list[Tensor]) -> Any:
    """For each passage, in nats a token."""
    return np.array([float((r.exp() * (r - c)).sum(-1).mean()) for r, c in zip(reference, candidate, strict=True)])


def main(folder: Path, name: str, count: int, held_out: int, types: list[str]) -> None:
    source, data = folder / "model.onnx", folder / f"data{count}"
    data.mkdir(parents=True, exist_ok=True)
    if not source.exists():
        export(name, source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    topics = sorted(set(pydoc_data.topics.topics.values()))
    for number, ids in enumerate(passages(tokenizer, " ".join(topics[0::2]), count)):
        np.save(data / f"{number:03}.npy", ids)
    files = {}
    for kind in types:
        files[kind] = folder / f"{kind}.onnx"
        report = kiln("quantize", source, "--weights", kind, "--data", data, "-o", files[kind])
        [logits] = report["check"]["outputs"]
        errors = ", ".join(f"{metric} {logits[metric]:.3g}" for metric in ("nrmse", "kl", "mismatch"))
        print(f"{kind} in {report['weights']['layers']} layers. The check found {errors}.", flush=True)
    if "int4" in files:
        files["plain int4"] = folder / "plain.onnx"
        round_plainly(source, files["int4"], files["plain int4"])

    texts = passages(tokenizer, " ".join(topics[1::2]), held_out) + passages(
        tokenizer, OTHER_TEXT.read_text(), held_out
    )
    reference = log_probabilities(source, texts)
    print("| Weights | MB | KL on other topics | KL on a licence |\n|---|---|---|---|")
    for kind, path in files.items():
        near, far = divergences(reference, log_probabilities(path, texts)).reshape(2, -1).mean(1)
        print(f"| {kind} | {path.stat().st_size / 1e6:.0f} | {near:.3g} | {far:.3g} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=16, help=f"of {LENGTH} tokens, that kiln gets")
    parser.add_argument("--held-out", type=int, default=4, help="passages of each text that judge")
    parser.add_argument("--weights", nargs="+", default=["int4", "int8"])
    options = parser.parse_args()
    main(options.folder, options.model, options.passages, options.held_out, options.weights)
