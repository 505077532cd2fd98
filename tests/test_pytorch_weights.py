"""kiln.compile takes a snapshot, and torch.compile follows the module. Neither cuts a gradient silently."""

import copy
import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import kiln
from kiln.pytorch import weights
from kit import DEVICE
from torch_kit import ROWS, error, mlp, places, randn, seeded  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")
LINEAR_IN_PYTORCH = {"torch_executed_ops": {torch.ops.aten.linear}, "min_block_size": 1}


@pytest.fixture
def builds(monkeypatch):
    made, build = [], kiln.jobs.build
    monkeypatch.setattr(kiln.jobs, "build", lambda *a, **k: made.append(a) or build(*a, **k))
    return made


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)
        self.register_buffer("calls", torch.zeros(32))

    def forward(self, x):
        self.calls.add_(1)
        return self.layer(x * self.calls)


def test_a_compiled_module_shares_nothing_with_the_original():
    module, x = Counting().to(DEVICE), randn(4, 32)
    module.note = {"sizes": [1]}
    compiled, twin = kiln.compile(module, x, **LINEAR_IN_PYTORCH), copy.deepcopy(module)
    assert {*places(compiled)} == {"kiln", "pytorch"}
    module.layer.weight.mul_(3)
    module.calls.fill_(7)
    module.note["sizes"].append(2)
    assert max(error(compiled(x), twin(x)) for _ in range(2)) < 1e-5
    assert (module.calls[0], compiled.note) == (7, {"sizes": [1]})
    assert error(copy.deepcopy(compiled)(x), twin(x)) < 1e-5
    original = weakref.ref(module.layer.weight)
    del module
    gc.collect()
    assert original() is None


def test_a_quantized_module_and_its_student_have_weights_of_their_own():
    module, x = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)).to(DEVICE), randn(32, 32)
    quantized = kiln.quantize(module, data=[x], torch_executed_ops={torch.ops.aten.layer_norm}, min_block_size=1)
    student, before = kiln.fake_quantize(quantized), quantized(x)
    module[1].weight.mul_(3)
    [bias] = [each for name, each in student.named_parameters() if name.endswith("1.bias")]
    bias.add_(1)
    frozen = student.freeze()
    bias.add_(1)
    assert max(error(quantized(x), before), error(kiln.compile(quantized)(x), before)) < 1e-5
    assert error(frozen(x), before + 1) < 1e-5
    assert not module[1].bias.any()


@pytest.mark.parametrize("options", [{}, LINEAR_IN_PYTORCH])
def test_a_gradient_through_a_compiled_module_is_an_error(options):
    compiled, head = kiln.compile(nn.Sequential(nn.Linear(32, 32), nn.Tanh()).to(DEVICE), ROWS, **options), mlp()
    with torch.enable_grad():
        x = randn(4, 32).requires_grad_()
        with pytest.raises(kiln.KilnError, match="no gradients"):
            (compiled(x * 2).mul_(2) + x).sum().backward()
        assert not compiled(x.detach()).requires_grad
        head(compiled(x.detach())).sum().backward()
    assert head[0].weight.grad.any()


def test_torch_compile_follows_shapes_weights_and_graph_breaks(builds):
    def function(module, x):
        y = module(x)
        return y * 2 if y.sum() > -1e9 else y

    compiled, first, second = torch.compile(function, backend="kiln", dynamic=True), mlp(), mlp()
    for rows in (2, 5, 9):
        x = randn(rows, 32)
        assert error(compiled(first, x), function(first, x)) < 1e-5
    assert len(builds) == 2
    assert error(compiled(second, x), function(second, x)) < 1e-5
    second[0].weight.mul_(2)
    assert error(compiled(second, x), function(second, x)) < 1e-5
    with torch.enable_grad(), pytest.raises(kiln.KilnError, match="no gradients"):
        torch.compile(first, backend="kiln", options={"precision": "fp16"})(x).sum().backward()


def step(**how):
    def change(module):
        with torch.enable_grad():
            module(randn(4, 32)).square().sum().backward()
        torch.optim.AdamW(module.parameters(), lr=0.05, **how).step()

    return change


def normalised():
    return nn.Sequential(nn.Linear(32, 256), nn.BatchNorm1d(256)).eval().to(DEVICE)


CHANGES = {
    "a step": step(foreach=False),
    "a foreach step": step(foreach=True),
    "a fused step": step(fused=True),
    "a moving average of data": lambda module: torch._foreach_mul_([p.data for p in module.parameters()], 0.999),
    "load_state_dict": lambda module: module.load_state_dict(normalised().state_dict()),
    "one element of data": lambda module: module[0].weight.data[77, 5].add_(1e-3),
    "a negation": lambda module: module[0].weight.data.neg_(),
    "rows in another order": lambda module: module[0].weight.data.copy_(module[0].weight.roll(1, 0)),
    "other data": lambda module: setattr(module[0].weight, "data", randn(256, 32)),
    "running statistics": lambda module: (module.train()(randn(4, 32)), module.eval()),
    "a buffer's data": lambda module: module[1].running_var.data.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_change_is_seen_by_every_watcher(change):
    module = normalised()
    tensors = [*module.parameters(), *module.buffers()]
    watches = [weights.Watch(tensors) for _ in range(2)]
    module(randn(4, 32)), module[0].weight.data_ptr(), module.load_state_dict(module.state_dict())
    assert not any(watch.has_changed(tensors) for watch in watches)
    CHANGES[change](module)
    assert [watch.has_changed(tensors) for watch in watches * 2] == [True, True, False, False]


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's own foreach kernels show it, above")
def test_a_write_that_leaves_the_mark_is_seen(monkeypatch):
    """As a GPU's foreach kernels write: at the start of a tensor, or anywhere inside an optimizer's step."""
    monkeypatch.setattr(weights, "may_change_unmarked", lambda tensor: True)
    tensor = nn.Parameter(torch.zeros(9000))
    memory = (ctypes.c_float * 9000).from_address(tensor.data_ptr())
    watch = weights.Watch([tensor])
    memory[3] = 1
    assert [watch.has_changed([tensor]) for _ in range(2)] == [True, False]
    memory[5000] = 1
    torch.optim.SGD([tensor]).step()
    assert [watch.has_changed([tensor]) for _ in range(2)] == [True, False]


def test_memory_that_numpy_reaches_is_read_at_every_call():
    arrays = [np.zeros(9000, np.float32), (own := torch.zeros(9000)).numpy()]
    tensors = [torch.from_numpy(arrays[0]), own]
    watch = weights.Watch(tensors)
    for array in arrays:
        assert not watch.has_changed(tensors)
        array[1234] = 1
        assert watch.has_changed(tensors)


def test_the_backend_builds_again_only_after_a_change_and_reads_no_weight_before_one(builds, monkeypatch):
    module, x = normalised(), randn(4, 32)
    compiled = torch.compile(module, backend="kiln")
    compiled(x)
    for change in ("a fused step", "running statistics"):
        CHANGES[change](module)
        assert error(compiled(x), module(x)) < 1e-5
    module[0].weight = nn.Parameter(randn(256, 32))
    expected = module(x)
    compiled(x)
    monkeypatch.setattr(weights, "checksum", None)
    assert error(compiled(x), expected) < 1e-5
    assert len(builds) == 4


def test_weights_that_keep_changing_run_in_pytorch_until_they_settle(builds, monkeypatch, caplog):
    backend = kiln.pytorch.backend.__globals__
    monkeypatch.setitem(backend, "EAGER_BUILDS", 1)
    module, x = normalised(), randn(4, 32)
    compiled = torch.compile(module, backend="kiln")
    for _ in range(4):
        CHANGES["a negation"](module)
        assert error(compiled(x), module(x)) < 1e-5
    assert (len(builds), caplog.text.count("keep changing")) == (1, 1)
    assert max(error(compiled(x), module(x)) for _ in range(backend["PATIENCE"] + 1)) < 1e-5
    assert len(builds) == 2


def test_a_buffer_that_the_graph_changes_stays_the_modules_own(builds):
    module, x = Counting().to(DEVICE), randn(4, 32)
    compiled, twin = torch.compile(module, backend="kiln", options={"min_block_size": 1}), copy.deepcopy(module)
    assert max(error(compiled(x), twin(x)) for _ in range(3)) < 1e-5
    count = len(builds)
    for each in (module, twin):
        each.calls.mul_(2)
    assert error(compiled(x), twin(x)) < 1e-5
    assert (module.calls[0], len(builds)) == (7, count)
    assert count > 0
