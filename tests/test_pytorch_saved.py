"""Saved modules: both formats open, and neither runs code from the file."""

import collections
import dataclasses
import enum
import json
import pickle
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

import kiln
from kit import DEVICE, FIXTURES
from torch_kit import ROWS, error, mlp, places, randn, seeded, twist  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")


def rewritten(source, target, ending, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(ending) else old.read(name))
    return target


def test_a_partitioned_module_loads_without_its_class(tmp_path):
    module, x = mlp(), randn(3, 32)
    compiled = kiln.compile(module, ROWS, torch_executed_ops={torch.ops.aten.tanh}, min_block_size=2)
    assert places(compiled) == ["kiln", "pytorch"]
    torch.save((x, module(x)), tmp_path / "pair.pt")
    code = "import kiln, sys, torch; x, y = torch.load(sys.argv[2]); "
    code += "torch.testing.assert_close(kiln.load_module(sys.argv[1])(x), y)"
    subprocess.run([sys.executable, "-c", code, compiled.save(tmp_path / "saved"), tmp_path / "pair.pt"], check=True)


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_module_of_every_format_still_runs(version, tmp_path):
    module, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), randn(3, 8)
    for number, weights in enumerate(module.parameters()):
        weights.copy_(torch.arange(weights.numel()).add(number).sin().view_as(weights))
    path = kiln.load_module(FIXTURES / f"module-{version}.pt").save(tmp_path / "again.pt")
    for saved in (kiln.load_module(FIXTURES / f"module-{version}.pt"), kiln.load_module(path)):
        path.write_bytes(b"a loaded module no longer needs its file")
        assert places(saved) == ["kiln", "pytorch", "kiln"]
        assert error(saved(x), module.to(DEVICE)(x)) < 1e-5


class Side(enum.Enum):
    LEFT = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Found:
    values: torch.Tensor
    side: Side


class Plain:
    def __init__(self, rows):
        self.rows = rows


Pair = collections.namedtuple("Pair", ["found", "plain"])


class Varied(nn.Module):
    """State, a custom operator, a branch, arithmetic on sizes, and outputs of many kinds."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 32))
        self.register_buffer("calls", torch.zeros(64, dtype=torch.bfloat16)[::2])

    def forward(self, x, side=Side.LEFT):
        self.calls += 1
        y = twist(self.layers(x)) * self.calls
        y = torch.cond(y.sum() > 0, lambda a: twist(a.sin()), lambda a: a.cos(), (y,))
        y = y.masked_fill(x > 9, -torch.inf).reshape(x.shape[0] * 2, -1)[:, 1:] + torch.ones(1, device=x.device)
        return Pair(Found(y, side), Plain(x.shape[0] // 2)), y.max(0), torch.float16


def test_what_stays_in_pytorch_and_the_outputs_classes_come_back(tmp_path):
    module, x = Varied().to(DEVICE), randn(6, 32)
    compiled = kiln.compile(module, ROWS, min_block_size=99, torch_executed_ops={torch.ops.tests.twist})
    compiled(x), module(x)
    loaded = kiln.load_module(compiled.save(tmp_path / "saved.pt"))
    for given in (x, -x):
        ((found, plain), largest, dtype), (expected, expected_largest, _) = loaded(given), module(given)
        assert error(found.values, expected.found.values) < 1e-6
        assert (type(found), found.side, type(plain), plain.rows, dtype) == (Found, Side.LEFT, Plain, 3, torch.float16)
        assert torch.equal(largest.indices, expected_largest.indices)


@pytest.mark.parametrize(
    "line",
    [
        "y = open({marker!r}, 'w')",
        "import os",
        "y = torch.save(linear, {marker!r})",
        "y = torch.ops.aten.from_file.default({marker!r}, True, 8)",
        "y = torch.ops.load_library({marker!r})",
        "y = linear.__class__",
        "y = [linear for _ in (1,)]",
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_a_graph_may_hold_nothing_but_operators(line, version, tmp_path):
    line, old = line.format(marker=str(tmp_path / "marker")) + "\n    ", "return (tanh,)"

    def in_pickle(data):
        start = data.index(b"\n\n\ndef forward")
        end = start + int.from_bytes(data[start - 4 : start], "little")
        code = data[start:end].replace(old.encode(), (line + old).encode())
        return data[: start - 4] + len(code).to_bytes(4, "little") + code + data[end:]

    def in_json(data):
        return data.decode().replace(old, json.dumps(line + old)[1:-1])

    change = ("data.pkl", in_pickle) if version == 1 else (".json", in_json)
    with pytest.raises(kiln.UsageError, match="no operation on tensors"):
        kiln.load_module(rewritten(FIXTURES / f"module-{version}.pt", tmp_path / "changed.pt", *change))
    assert not (tmp_path / "marker").exists()


def test_a_name_off_the_allow_list_is_neither_imported_nor_called(tmp_path, monkeypatch):
    class Writing:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    torch.save({"kiln_module": 1, "module": Writing()}, tmp_path / "calls.pt")
    with pytest.raises(kiln.UsageError, match=r"io\.open, which is not on the allow-list"):
        kiln.load_module(tmp_path / "calls.pt")
    (tmp_path / "unread.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')\nclass Output: ...")
    monkeypatch.syspath_prepend(tmp_path)
    for version, ending, change in [
        (1, "data.pkl", lambda data: data.replace(b"__builtin__\ndict\n", b"unread\nOutput\n")),
        (2, ".json", lambda data: data.replace(b"builtins:dict", b"unread:Output")),
    ]:
        with pytest.raises(kiln.UsageError, match=r"unread\.Output; import that first"):
            kiln.load_module(rewritten(FIXTURES / f"module-{version}.pt", tmp_path / "a.pt", ending, change))
    assert not (tmp_path / "marker").exists()


def test_other_files_are_refused_by_name(tmp_path):
    newer = rewritten(FIXTURES / "module-2.pt", tmp_path / "newer", ".json", lambda _: '{"kiln_module": 3}')
    with pytest.raises(kiln.UnsupportedError, match=r"format 3.* up to 2"):
        kiln.load_module(newer)
    torch.save(mlp().state_dict(), tmp_path / "weights")
    (tmp_path / "pickle").write_bytes(pickle.dumps([1]))
    (tmp_path / "short").write_bytes((FIXTURES / "module-2.pt").read_bytes()[:-99])
    for name in ("weights", "pickle", "short"):
        with pytest.raises(kiln.UsageError, match=f"{name}.* not written by a compiled module"):
            kiln.load_module(tmp_path / name)
