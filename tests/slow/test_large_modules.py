"""A module whose weights pass the 2 GB that ONNX's format allows. It needs about 5 GB of memory."""

import gc

import torch
from torch import nn

import kiln
from torch_kit import error, seeded  # noqa: F401

ROWS = 2**31 // 4096 + 9999


def test_a_module_over_2_gb_compiles_saves_and_loads(tmp_path):
    table = nn.Embedding.from_pretrained(torch.empty(ROWS, 1024).copy_(torch.arange(ROWS).sin()[:, None]))
    module, ids = nn.Sequential(table, nn.Linear(1024, 8)), torch.tensor([0, 12345, ROWS - 1])
    expected, compiled = module(ids), kiln.compile(module, ids)
    del module, table
    gc.collect()
    path = compiled.save(tmp_path / "large.pt")
    del compiled
    assert path.stat().st_size > 2**31
    loaded = kiln.load_module(path)
    path.unlink()
    assert error(loaded(ids), expected) < 1e-5
