"""Small PyTorch modules, and ways to compare them, for the tests of kiln.compile."""

import pytest
import torch
from torch import nn

import kiln
from kit import DEVICE, rel

ROWS = kiln.Input(min_shape=(1, 32), opt_shape=(4, 32), max_shape=(16, 32))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch.no_grad():
        yield


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def error(actual, expected):
    assert (actual.dtype, actual.shape, actual.device) == (expected.dtype, expected.shape, expected.device)
    return rel(actual.detach().double().cpu(), expected.detach().double().cpu())


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)).to(DEVICE)


def places(compiled):
    return [partition["runs_in"] for partition in compiled.report["partitions"]]


@torch.library.custom_op("tests::twist", mutates_args=())
def twist(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1) * 2


twist.register_fake(torch.empty_like)


class Twisted(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = mlp(), mlp()

    def forward(self, x):
        return (self.after(twist(self.before(x))) + x).reshape(x.shape[0] * 2, 16)
