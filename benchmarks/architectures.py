"""YOLOX and ResNet-50 in PyTorch, with their batch norms folded in, as in an exported model."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def conv(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2)


def swish(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    return nn.Sequential(conv(inputs, outputs, size, stride), nn.SiLU())


class CrossStage(nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int, is_residual: bool = False) -> None:
        super().__init__()
        half, self.is_residual = outputs // 2, is_residual
        self.deep, self.shallow, self.merge = swish(inputs, half), swish(inputs, half), swish(outputs, outputs)
        self.blocks = nn.ModuleList(nn.Sequential(swish(half, half), swish(half, half, 3)) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        y = self.deep(x)
        for block in self.blocks:
            y = y + block(y) if self.is_residual else block(y)
        return self.merge(torch.cat([y, self.shallow(x)], 1))


class PyramidPool(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduce, self.merge = swish(width, width // 2), swish(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(x)
        return self.merge(torch.cat([x, *(functional.max_pool2d(x, size, 1, size // 2) for size in (5, 9, 13))], 1))


class Head(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.stem = swish(inputs, width)
        self.class_tower = nn.Sequential(swish(width, width, 3), swish(width, width, 3))
        self.box_tower = nn.Sequential(swish(width, width, 3), swish(width, width, 3))
        self.classes, self.box, self.objectness = (conv(width, count) for count in (80, 4, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        box, classes = self.box_tower(x), self.class_tower(x)
        return torch.cat([self.box(box), self.objectness(box).sigmoid(), self.classes(classes).sigmoid()], 1).flatten(2)


class Yolox(nn.Module):
    """With undecoded outputs, as its ONNX export has. The defaults are YOLOX-L."""

    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        w, d = width, depth
        self.stage2 = nn.Sequential(swish(12, w, 3), swish(w, 2 * w, 3, 2), CrossStage(2 * w, 2 * w, d, True))
        self.stage3 = nn.Sequential(swish(2 * w, 4 * w, 3, 2), CrossStage(4 * w, 4 * w, 3 * d, True))
        self.stage4 = nn.Sequential(swish(4 * w, 8 * w, 3, 2), CrossStage(8 * w, 8 * w, 3 * d, True))
        self.stage5 = nn.Sequential(swish(8 * w, 16 * w, 3, 2), PyramidPool(16 * w), CrossStage(16 * w, 16 * w, d))
        self.lateral5, self.top_down4 = swish(16 * w, 8 * w), CrossStage(16 * w, 8 * w, d)
        self.lateral4, self.top_down3 = swish(8 * w, 4 * w), CrossStage(8 * w, 4 * w, d)
        self.down3, self.bottom_up4 = swish(4 * w, 4 * w, 3, 2), CrossStage(8 * w, 8 * w, d)
        self.down4, self.bottom_up5 = swish(8 * w, 8 * w, 3, 2), CrossStage(16 * w, 16 * w, d)
        self.heads = nn.ModuleList(Head(n * w, 4 * w) for n in (4, 8, 16))

    def forward(self, images: Tensor) -> Tensor:
        c3 = self.stage3(self.stage2(torch.cat([images[..., y::2, x::2] for x in (0, 1) for y in (0, 1)], 1)))
        c4 = self.stage4(c3)
        l5 = self.lateral5(self.stage5(c4))
        l4 = self.lateral4(self.top_down4(torch.cat([functional.interpolate(l5, scale_factor=2.0), c4], 1)))
        p3 = self.top_down3(torch.cat([functional.interpolate(l4, scale_factor=2.0), c3], 1))
        p4 = self.bottom_up4(torch.cat([self.down3(p3), l4], 1))
        p5 = self.bottom_up5(torch.cat([self.down4(p4), l5], 1))
        return torch.cat([head(p) for head, p in zip(self.heads, (p3, p4, p5), strict=True)], 2).transpose(1, 2)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, groups: int) -> None:
        super().__init__()
        inner = outputs // (4 if groups == 1 else 2)
        spatial = nn.Conv2d(inner, inner, 3, stride, 1, groups=groups)
        self.body = nn.Sequential(conv(inputs, inner), nn.ReLU(), spatial, nn.ReLU(), conv(inner, outputs))
        self.shortcut = nn.Identity() if inputs == outputs else conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.body(x) + self.shortcut(x))


def resnet50(groups: int = 1) -> nn.Module:
    """With 32 groups it is ResNeXt-50."""
    layers, width = [conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, count in enumerate((3, 4, 6, 3)):
        for block in range(count):
            layers.append(Bottleneck(width, 256 << stage, 2 if stage and not block else 1, groups))
            width = 256 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


class Inverted(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        inner, self.is_residual = inputs * expansion, inputs == outputs and stride == 1
        expand = [conv(inputs, inner), nn.ReLU6()] if expansion > 1 else []
        depthwise = nn.Conv2d(inner, inner, 3, stride, 1, groups=inner)
        self.body = nn.Sequential(*expand, depthwise, nn.ReLU6(), conv(inner, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.is_residual else self.body(x)


def mobilenet_v2() -> nn.Module:
    layers, width = [conv(3, 32, 3, 2), nn.ReLU6(), Inverted(32, 16, 1, 1)], 16
    for outputs, count, stride in ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
        for block in range(count):
            layers.append(Inverted(width, outputs, 6, 1 if block else stride))
            width = outputs
    head = [conv(width, 1280), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    return nn.Sequential(*layers, *head)


@torch.no_grad()  # type: ignore[untyped-decorator]
def normalised(model: nn.Module, sample: Tensor, spread: float = 1.0) -> nn.Module:
    """Rescales each convolution so that its outputs on `sample` have this deviation, as a folded batch norm does."""

    def rescale(layer: nn.Conv2d, _: tuple[Tensor, ...], y: Tensor) -> Tensor:
        mean, deviation = y.mean((0, 2, 3)), (y.std((0, 2, 3)) + 1e-6) / spread
        layer.weight /= deviation[:, None, None, None]
        layer.bias.sub_(mean).div_(deviation)
        return (y - mean[:, None, None]) / deviation[:, None, None]

    hooks = [layer.register_forward_hook(rescale) for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    model(sample)
    for hook in hooks:
        hook.remove()
    return model
