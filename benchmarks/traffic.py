"""What a server sees, where few requests have the same shape: python -m benchmarks.traffic bert-base|minilm

Requests are padded batches of 1 to 32 texts of 8 to 256 tokens. Each is timed from Python, until its result is ready.
BERT-base runs in FP16 on the GPU, and MiniLM in FP32 on the CPU. The weights are seeded.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

import kiln
from benchmarks.preparing import add_build_options, engine_folder

Request = tuple[Tensor, Tensor]
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
SUBJECTS = {"bert-base": ({}, "cuda", "fp16"), "minilm": (MINILM, "cpu", "fp32")}
SHORTEST, LONGEST = 8, 256


class Encoder(nn.Module):
    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.bert(input_ids=ids, attention_mask=mask).last_hidden_state


def padded_texts(batch: int, length: int) -> Request:
    lengths = torch.randint(length // 2, length + 1, (batch, 1))
    return torch.randint(5, 30000, (batch, length)), (torch.arange(length) < lengths).long()


def distinct_requests(count: int, most_texts: int) -> list[Request]:
    lengths = LONGEST - SHORTEST + 1
    shapes = torch.randperm(most_texts * lengths)[:count].tolist()
    return [padded_texts(1 + shape // lengths, SHORTEST + shape % lengths) for shape in shapes]


def seeded(subject: str) -> nn.Module:
    torch.manual_seed(0)
    return Encoder(SUBJECTS[subject][0]).eval()


def build(subject: str, most_texts: int, effort: int | None, folder: Path) -> Path:
    _, device, precision = SUBJECTS[subject]
    engine = folder / f"{subject}-{most_texts}.kiln"
    if engine.exists():
        return engine
    axes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    path, names = engine.with_suffix(".onnx"), ["ids", "mask"]
    torch.onnx.export(
        seeded(subject), padded_texts(8, 128), path, input_names=names, dynamic_shapes=(axes, axes), verbose=False
    )
    typical = (min(8, most_texts), 128)
    return kiln.build(
        path,
        engine,
        device=device,
        precision=precision,
        effort=effort,
        data=[padded_texts(*typical)],
        min_shapes=dict.fromkeys(names, (1, SHORTEST)),
        opt_shapes=dict.fromkeys(names, typical),
        max_shapes=dict.fromkeys(names, (most_texts, LONGEST)),
    )


def milliseconds(run: Callable[..., object], request: Request) -> float:
    start = time.perf_counter()
    run(*request)
    if request[0].is_cuda:
        torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def print_row(title: str, times: list[float]) -> None:
    print(f"| {title} | {statistics.median(times):.2f} | {statistics.mean(times):.2f} | {max(times):.2f} |", flush=True)


def measure(subject: str, path: Path, count: int, most_texts: int) -> None:
    _, device, precision = SUBJECTS[subject]
    engine = kiln.load(path, device=device, no_compile=True)
    torch.manual_seed(0)
    requests, largest = distinct_requests(count, most_texts), padded_texts(most_texts, LONGEST)
    print(f"{subject} on {engine.device}; the first call took {milliseconds(engine, largest):.0f} ms\n")
    print("| In milliseconds | Median | Mean | Worst |\n|---|---|---|---|")
    # On a GPU, the second call with a shape captures its graph.
    turns = [[milliseconds(engine, request) for _ in range(3)] for request in requests]
    for turn, title in enumerate(["kiln, a new shape", "kiln, its second call", "kiln, its third call"]):
        print_row(title, [times[turn] for times in turns])
    print(f"| A new shape over its third call | {statistics.median(new / third for new, _, third in turns):.2f} | | |")
    model = seeded(subject)
    if precision == "fp16":
        model.half()
        torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles for each new shape
    model(*largest)
    print_row("PyTorch eager", [milliseconds(model, request) for request in requests])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=SUBJECTS)
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--most-texts", type=int, default=32, help="in one request")
    add_build_options(parser)
    arguments = parser.parse_args()
    with engine_folder(parser, arguments) as folder, torch.no_grad():
        torch.set_default_device(SUBJECTS[arguments.subject][1])
        built = build(arguments.subject, arguments.most_texts, arguments.effort, folder)
        if not arguments.prepare:
            measure(arguments.subject, built, arguments.requests, arguments.most_texts)
