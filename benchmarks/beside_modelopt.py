"""Quantizes trained models with kiln and with ModelOpt, each with its defaults and the same data, and judges both.

python -m benchmarks.beside_modelopt DATA FOLDER [CASE ...] [--tools kiln modelopt]

A CASE is such as yolox-nano:fp8. More switches for kiln go after a plus, as in raft-small:int8+recover.
DATA is as for benchmarks.verdicts. FOLDER keeps each result, which a later run reuses: delete a .json to measure again.
ModelOpt must be installed, with the packages that docs/modelopt.md lists. Everything runs on one thread of the CPU.
"""

import argparse
import csv
import importlib
import json
import os
import pydoc_data.topics
import resource
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime

from benchmarks import detection, tasks
from benchmarks.command import kiln
from benchmarks.networks import Arrays
from benchmarks.tasks import Task

CALIBRATION_PHOTOS, CALIBRATION_PASSAGES, JUDGED_PASSAGES = 32, 16, 4
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Row = dict[str, Any]


# ---- The models that see images ----


def imagenet(data: Path, judged: int) -> tuple[list[Arrays], list[Arrays], list[int]]:
    """Photos to calibrate on, other photos to judge by, and the classes of those."""
    rows = list(csv.reader((data / "imagenet1k/labels.csv").read_text().splitlines()))[1:]
    test = rows[:: len(rows) // judged][:judged]
    others = [row for row in rows if row not in test]

    def samples(chosen: list[list[str]]) -> list[Arrays]:
        pixels = (tasks.photo(data / "imagenet1k" / file, 224) / 255 for file, _ in chosen)
        return [{"x": tasks.planes((each - tasks.MEAN) / tasks.DEVIATION)} for each in pixels]

    calibration = others[:: len(others) // CALIBRATION_PHOTOS][:CALIBRATION_PHOTOS]
    return samples(calibration), samples(test), [int(label) for _, label in test]


def resnet(data: Path, folder: Path) -> Task:
    calibration, test, labels = imagenet(data, 250)

    def top1(outputs: Sequence[Arrays]) -> float:
        return 100 * float(np.mean(np.equal([output["logits"].argmax() for output in outputs], labels)))

    model = tasks.export(tasks.trained_resnet18, test[0], "logits", folder / "resnet18.onnx")
    return Task(model, calibration, test, "top-1", top1)


def dinov2(data: Path, folder: Path) -> Task:
    """It has no labels, so its score is how near each photo's embedding stays to the FP32 model's."""

    def make() -> Any:
        import transformers

        network = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
        return tasks.module_of(network, lambda network, x: network(x).pooler_output)

    def similarity(outputs: Sequence[Arrays]) -> float:
        given, exact = (np.concatenate([each["embedding"] for each in side]) for side in (outputs, reference(task)))
        return 100 * float(
            np.mean((given * exact).sum(1) / np.linalg.norm(given, axis=1) / np.linalg.norm(exact, axis=1))
        )

    def reference(task: Task) -> list[Arrays]:
        return exact_outputs(task, folder)

    calibration, test, _ = imagenet(data, 40)
    task = Task(
        tasks.export(make, test[0], "embedding", folder / "dinov2.onnx"), calibration, test, "cosine", similarity
    )
    return task


def yolox(data: Path, folder: Path) -> Task:
    calibration, test = (sorted((data / name).glob("*.jpg")) for name in ("coco_calib32", "coco_val128/images"))

    def score(outputs: Sequence[Arrays]) -> float:
        return detection.mean_average_precision([detection.from_yolox(each["output"], 416) for each in outputs], test)

    samples = ([tasks.yolox_sample(path) for path in paths] for paths in (calibration, test))
    return Task(data / "models/yolox_nano.onnx", next(samples), next(samples), "mAP", score)


def raft(data: Path, folder: Path) -> Task:
    """Its score is the mean distance from the FP32 model's flow. The true error hardly moves when a surface ripples."""

    def drift(outputs: Sequence[Arrays]) -> float:
        return float(np.linalg.norm(outputs[0]["flow"] - exact_outputs(task, folder)[0]["flow"], axis=1).mean())

    task = replace(tasks.stereo(data, folder), score_name="drift in pixels", score=drift)
    return task


VISION = {"resnet-18": resnet, "yolox-nano": yolox, "dinov2-small": dinov2, "raft-small": raft}


def run_as_written(model: Path, samples: list[Arrays]) -> list[Arrays]:
    """With no optimization, since ONNX Runtime's own 8-bit kernels round more than the file says."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options)
    names = [port.name for port in session.get_outputs()]
    return [dict(zip(names, session.run(None, sample), strict=True)) for sample in samples]


def exact_outputs(task: Task, folder: Path) -> list[Arrays]:
    path = folder / f"{task.model.stem}.exact.npz"
    if not path.exists():
        outputs = run_as_written(task.model, task.test)
        np.savez(path, allow_pickle=False, **{name: np.stack([each[name] for each in outputs]) for name in outputs[0]})
    stacked = dict(np.load(path))
    return [{name: values[index] for name, values in stacked.items()} for index in range(len(task.test))]


def relative_error(outputs: list[Arrays], exact: list[Arrays]) -> float:
    """Of the worst output."""
    pairs = [[np.stack([each[name] for each in side]) for side in (outputs, exact)] for name in exact[0]]
    return max(float(np.linalg.norm(given - wanted) / np.linalg.norm(wanted)) for given, wanted in pairs)


def quantized_layers(path: Path) -> str:
    """How many products have both operands in 8 bits."""
    nodes = onnx.load(path, load_external_data=False).graph.node
    narrow: set[str] = set()
    for node in nodes:
        is_view = node.op_type in ("Cast", "Reshape", "Transpose") and node.input[0] in narrow
        if is_view or node.op_type == "DequantizeLinear":
            narrow.add(node.output[0])
    products = [node for node in nodes if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")]
    return f"{sum(set(node.input[:2]) <= narrow for node in products)} of {len(products)}"


# ---- The two tools. Each returns the processor time that it took. ----


def quantize_with_kiln(model: Path, samples: list[Arrays], output: Path, *options: str) -> float:
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, KILN_CACHE_DIR=f"{scratch}/cache"):
        Path(scratch, "data").mkdir()
        for number, sample in enumerate(samples):
            np.savez(f"{scratch}/data/{number:03}.npz", allow_pickle=False, **sample)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        kiln("quantize", model, "--data", f"{scratch}/data", "--device=cpu", "--threads=1", *options, "-o", output)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@contextmanager
def sessions_on_one_thread() -> Iterator[None]:
    """ModelOpt has no option for it, and the idle threads of ONNX Runtime would count as its work."""
    create = onnxruntime.InferenceSession.__init__

    def create_on_one_thread(session: Any, model: Any, sess_options: Any = None, *more: Any, **named: Any) -> None:
        options = sess_options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        create(session, model, options, *more, **named)

    with mock.patch.object(onnxruntime.InferenceSession, "__init__", create_on_one_thread):
        yield


def quantize_with_modelopt(model: Path, samples: list[Arrays], output: Path, precision: str) -> float:
    """Importing it takes some seconds more, which are not counted."""
    quantize = importlib.import_module("modelopt.onnx.quantization").quantize
    data = {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}
    with tempfile.TemporaryDirectory() as scratch, sessions_on_one_thread():
        copy = Path(scratch, model.name)  # it writes beside the model
        copy.write_bytes(model.read_bytes())
        start = time.process_time()
        quantize(str(copy), precision, data, calibration_eps=["cpu"], output_path=str(output), log_level="ERROR")
        return time.process_time() - start


def measure_vision(task: Task, tool: str, form: str, output: Path) -> Row:
    precision, *switches = form.split("+")
    if tool == "kiln":
        options = ["--precision", precision, *(f"--{switch}" for switch in switches)]
        seconds = quantize_with_kiln(task.model, task.calibration, output, *options)
    else:
        seconds = quantize_with_modelopt(task.model, task.calibration, output, precision)
    outputs, exact = run_as_written(output, task.test), exact_outputs(task, output.parent)
    return {
        "samples": f"{len(task.calibration)} and {len(task.test)}",
        "layers": quantized_layers(output),
        "score": f"{task.score_name} {task.score(outputs):.4g} (FP32: {task.score(exact):.4g})",
        "error": f"rel {relative_error(outputs, exact):.3g}",
        "seconds": round(seconds, 1),
    }


# ---- The language model ----


def measure_language_model(tool: str, recipe: str, output: Path) -> Row:
    """ModelOpt's AWQ works on the PyTorch module, which then simulates its codes."""
    import torch
    import transformers

    from benchmarks import weights

    torch.set_num_threads(1)
    source, topics = output.parent / "smollm2.onnx", sorted(set(pydoc_data.topics.topics.values()))
    if not source.exists():
        weights.export(LANGUAGE_MODEL, source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    calibration = weights.passages(tokenizer, " ".join(topics[0::2]), CALIBRATION_PASSAGES)
    texts = (" ".join(topics[1::2]), weights.OTHER_TEXT.read_text())
    test = [ids for text in texts for ids in weights.passages(tokenizer, text, JUDGED_PASSAGES)]
    if tool == "kiln":
        options = ["--weights", "int4"] if recipe == "default" else ["--recipe", recipe]
        seconds = quantize_with_kiln(source, [{"ids": ids} for ids in calibration], output, *options)
        layers = sum(node.op_type == "DequantizeLinear" for node in onnx.load(output).graph.node)
        given = weights.log_probabilities(output, test)
    else:
        if not hasattr(torch.jit, "script"):  # ModelOpt decorates functions with it
            torch.jit.script = lambda function: function
        mtq = importlib.import_module("modelopt.torch.quantization")
        network = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32).eval()
        start = time.process_time()
        with torch.no_grad():
            batch = torch.from_numpy(np.concatenate(calibration))
            mtq.quantize(network, getattr(mtq, recipe), lambda each: each.model(batch))
            seconds = time.process_time() - start
            given = [network(torch.from_numpy(ids)).logits[0].log_softmax(-1) for ids in test]
        layers = sum(
            each.weight_quantizer.is_enabled for each in network.modules() if hasattr(each, "weight_quantizer")
        )
    near, far = weights.divergences(weights.log_probabilities(source, test), given).reshape(2, -1).mean(1)
    return {
        "samples": f"{len(calibration)} and {len(test)}",
        "layers": layers,
        "score": f"KL {near:.3g} on other topics",
        "error": f"KL {far:.3g} on a licence",
        "seconds": round(seconds, 1),
    }


def kept(path: Path, measure: Callable[[], Row]) -> Row:
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return dict(json.loads(path.read_text()))


def main(data: Path, folder: Path, cases: list[str], tools: list[str]) -> None:
    @cache
    def task_named(name: str) -> Task:
        return VISION[name](data, folder)

    def measure(case: str, tool: str) -> Row:
        (name, form), output = case.split(":"), folder / f"{case.replace(':', '.')}.{tool}.onnx"
        if name in VISION:
            return kept(output.with_suffix(".json"), lambda: measure_vision(task_named(name), tool, form, output))
        return kept(output.with_suffix(".json"), lambda: measure_language_model(tool, form, output))

    folder.mkdir(parents=True, exist_ok=True)
    print(
        "| Case | Tool | Samples given and judged | Layers quantized | Score | Error | Seconds |\n" + "|---" * 7 + "|"
    )
    for case in cases:
        for tool in tools:
            if (case, tool) != ("smollm2:default", "modelopt"):  # its default is INT4_AWQ_CFG
                print("|", " | ".join(map(str, [case, tool, *measure(case, tool).values()])), "|", flush=True)


if __name__ == "__main__":
    everything = [f"{name}:{precision}" for name in VISION for precision in ("int8", "fp8")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=[*everything, "smollm2:INT4_AWQ_CFG", "smollm2:default"])
    parser.add_argument("--tools", nargs="+", default=["kiln", "modelopt"], choices=["kiln", "modelopt"])
    arguments = parser.parse_args()
    main(arguments.data, arguments.folder, arguments.cases, arguments.tools)
