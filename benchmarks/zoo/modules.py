"""The zoo's networks that no library has."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


class Call(nn.Module):
    """Gives a model positional inputs and tensor outputs."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(self.model, *inputs)


class UNet3d(nn.Module):
    """nnU-Net's shape, as in MLPerf's 3D-UNet."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 320, 320)) -> None:
        super().__init__()

        def stage(wide_in: int, wide: int, stride: int) -> nn.Module:
            return nn.Sequential(
                nn.Conv3d(wide_in, wide, 3, stride, 1),
                nn.InstanceNorm3d(wide, affine=True),
                nn.LeakyReLU(),
                nn.Conv3d(wide, wide, 3, 1, 1),
                nn.InstanceNorm3d(wide, affine=True),
                nn.LeakyReLU(),
            )

        pairs = list(pairwise(widths))
        self.down = nn.ModuleList([stage(1, widths[0], 1), *(stage(a, b, 2) for a, b in pairs)])
        self.enlarge = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in reversed(pairs))
        self.up = nn.ModuleList(stage(2 * a, a, 1) for a, _ in reversed(pairs))
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        for enlarge, stage, skip in zip(self.enlarge, self.up, reversed(skips[:-1]), strict=True):
            x = stage(torch.cat([enlarge(x), skip], 1))
        return self.head(x)


class DenseBlock(nn.Module):
    """Each layer reads all that came before it."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(64 + 32 * i, 32 if i < 4 else 64, 3, padding=1) for i in range(5))

    def forward(self, x: Tensor) -> Tensor:
        pieces = [x]
        for layer in self.layers[:4]:
            pieces.append(nn.functional.leaky_relu(layer(torch.cat(pieces, 1)), 0.2))
        return x + 0.2 * self.layers[4](torch.cat(pieces, 1))


def esrgan() -> nn.Module:
    """Real-ESRGAN's six-block form, which makes an image four times larger."""

    def enlarge() -> list[nn.Module]:
        return [nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2)]

    def block() -> nn.Module:
        return Call(nn.Sequential(DenseBlock(), DenseBlock(), DenseBlock()), lambda m, x: x + 0.2 * m(x))

    first, last = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 3, 3, padding=1)
    return nn.Sequential(first, *(block() for _ in range(6)), *enlarge(), *enlarge(), last)
