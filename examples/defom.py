"""DEFOM-Stereo (Jiang et al., 2025), small, written from its description, with seeded weights.

The trained model was not run. Its checkpoint names its tensors in the authors' way, which the description does not
give, so `load` takes only a state dict with the names used here.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

SCALES = (0.125, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0)
SCALE_ITERATIONS = 8
TAP_WIDTHS = (48, 96, 192, 384)
WIDTH, DECODER_WIDTH, HIDDEN = 384, 64, 128


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias)


def resized(x: Tensor, size: tuple[int, ...]) -> Tensor:
    return functional.interpolate(x, size, mode="bilinear", align_corners=True)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, 1e-6), nn.LayerNorm(WIDTH, 1e-6)
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.gains = nn.Parameter(torch.full((2, WIDTH), 0.5))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).reshape(len(x), -1, 3, WIDTH // 64, 64).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x + self.gains[0] * self.project(attended)
        return x + self.gains[1] * self.mlp(self.norm2(x))


class Transformer(nn.Module):
    """DINOv2. It gives every third block's tokens, as images."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 14, 14)
        self.class_token = nn.Parameter(torch.randn(1, 1, WIDTH) * 0.02)
        self.positions = nn.Parameter(torch.randn(1, WIDTH, 37, 37) * 0.02)
        self.blocks, self.norm = nn.ModuleList(Block() for _ in range(12)), nn.LayerNorm(WIDTH, 1e-6)

    def forward(self, images: Tensor) -> list[Tensor]:
        grid = (int(images.shape[2]) // 16, int(images.shape[3]) // 16)
        x = self.patches(resized(images, (14 * grid[0], 14 * grid[1])))
        x = (x + functional.interpolate(self.positions, grid, mode="bicubic")).flatten(2).transpose(1, 2)
        x, taps = torch.cat([self.class_token.expand(len(x), -1, -1), x], 1), []
        for number, block in enumerate(self.blocks):
            x = block(x)
            if number % 3 == 2:
                taps.append(self.norm(x)[:, 1:].transpose(1, 2).reshape(len(x), WIDTH, *grid))
        return taps


class Decoder(nn.Module):
    """DPT. It gives the fused map, and the four that went into it."""

    def __init__(self) -> None:
        super().__init__()
        a, b, _, d = TAP_WIDTHS
        resamplers = [nn.ConvTranspose2d(a, a, 4, 4), nn.ConvTranspose2d(b, b, 2, 2), nn.Identity(), conv(d, d, 3, 2)]
        self.levels = nn.ModuleList(
            nn.Sequential(conv(WIDTH, width, 1), resample, conv(width, DECODER_WIDTH, bias=False))
            for width, resample in zip(TAP_WIDTHS, resamplers, strict=True)
        )
        self.sides, self.units = (nn.ModuleList(self.unit() for _ in range(count)) for count in (3, 4))
        self.exits = nn.ModuleList(conv(DECODER_WIDTH, DECODER_WIDTH, 1) for _ in range(4))

    @staticmethod
    def unit() -> nn.Module:
        return nn.Sequential(
            nn.ReLU(), conv(DECODER_WIDTH, DECODER_WIDTH), nn.ReLU(), conv(DECODER_WIDTH, DECODER_WIDTH)
        )

    def forward(self, taps: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        maps = [level(tap) for level, tap in zip(self.levels, taps, strict=True)]
        x = maps[3]
        for i in (3, 2, 1, 0):
            x = x if i == 3 else x + (maps[i] + self.sides[i](maps[i]))
            x = x + self.units[i](x)
            x = self.exits[i](resized(x, maps[i - 1].shape[2:]) if i else x)
        return x, maps


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: type[nn.Module], stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv(inputs, outputs, 3, stride), norm(outputs), nn.ReLU(), conv(outputs, outputs), norm(outputs), nn.ReLU()
        )
        changes = stride > 1 or inputs != outputs
        self.shortcut = nn.Sequential(conv(inputs, outputs, 1, stride), norm(outputs)) if changes else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.shortcut(x) + self.body(x))


def pair(inputs: int, outputs: int, norm: type[nn.Module], stride: int) -> nn.Module:
    return nn.Sequential(Residual(inputs, outputs, norm, stride), Residual(outputs, outputs, norm))


def trunk(norm: type[nn.Module]) -> nn.Module:
    pairs = [pair(64, 64, norm, 1), pair(64, 96, norm, 2), pair(96, HIDDEN, norm, 2)]
    return nn.Sequential(conv(3, 64, 7), norm(64), nn.ReLU(), *pairs)


def adapter(norm: type[nn.Module]) -> nn.Module:
    return nn.Sequential(conv(DECODER_WIDTH, HIDDEN), norm(HIDDEN), nn.ReLU())


class ContextLevel(nn.Module):
    """Gives its map, a GRU's first state, and that GRU's three gate offsets."""

    def __init__(self, level: int) -> None:
        super().__init__()
        norm = nn.BatchNorm2d
        self.body, self.adapter = pair(HIDDEN, HIDDEN, norm, 2) if level else trunk(norm), adapter(norm)
        self.state, self.context = (
            nn.Sequential(Residual(HIDDEN, HIDDEN, norm) if level < 2 else nn.Identity(), conv(HIDDEN, HIDDEN))
            for _ in range(2)
        )
        self.offsets = conv(HIDDEN, 3 * HIDDEN)

    def forward(self, x: Tensor, features: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        x = self.body(x)
        adapted = x + self.adapter(features)
        return x, self.state(adapted).tanh(), self.offsets(self.context(adapted).relu()).split(HIDDEN, 1)


class Gru(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.update, self.reset, self.candidate = (conv(HIDDEN + inputs, HIDDEN) for _ in range(3))

    def forward(self, state: Tensor, offsets: list[Tensor], *inputs: Tensor) -> Tensor:
        both = torch.cat([state, *inputs], 1)
        update, reset = (self.update(both) + offsets[0]).sigmoid(), (self.reset(both) + offsets[1]).sigmoid()
        candidate = (self.candidate(torch.cat([reset * state, *inputs], 1)) + offsets[2]).tanh()
        return (1 - update) * state + update * candidate


class Update(nn.Module):
    def __init__(self, lookups: int) -> None:
        super().__init__()
        self.of_lookup = nn.Sequential(conv(lookups, 64, 1), nn.ReLU(), conv(64, 64), nn.ReLU())
        self.of_disparity = nn.Sequential(conv(1, 64, 7), nn.ReLU(), conv(64, 64), nn.ReLU())
        self.motion = conv(128, HIDDEN - 1)
        self.grus = nn.ModuleList([Gru(2 * HIDDEN), Gru(2 * HIDDEN), Gru(HIDDEN)])
        self.head = nn.Sequential(conv(HIDDEN, 256), nn.ReLU(), conv(256, 1))

    def forward(self, states: list[Tensor], offsets: list[list[Tensor]], lookup: Tensor, disparity: Tensor) -> Tensor:
        """Replaces the states, from coarse to fine, and gives the step."""
        fine, middle, coarse = states
        coarse = self.grus[2](coarse, offsets[2], functional.avg_pool2d(middle, 3, 2, 1))
        pooled = functional.avg_pool2d(fine, 3, 2, 1)
        middle = self.grus[1](middle, offsets[1], pooled, resized(coarse, middle.shape[2:]))
        motion = self.motion(torch.cat([self.of_lookup(lookup), self.of_disparity(disparity)], 1)).relu()
        fine = self.grus[0](fine, offsets[0], motion, disparity, resized(middle, fine.shape[2:]))
        states[:] = fine, middle, coarse
        return self.head(fine).float()


def look_up(volume: Tensor, centres: Tensor, radius: int) -> Tensor:
    """`volume` has a row for each pixel of `centres`, which is [N, 1, H, W]. The result has a channel for each tap."""
    places = centres.reshape(-1, 1, 1, 1) + torch.arange(-radius, radius + 1, device=volume.device).view(1, 1, -1, 1)
    x = 2 * places / (int(volume.shape[-1]) - 1) - 1
    samples = functional.grid_sample(volume, torch.cat([x, torch.zeros_like(x)], -1), align_corners=True)
    return samples.reshape(len(centres), *centres.shape[2:], -1).permute(0, 3, 1, 2)


class DefomStereo(nn.Module):
    """Takes two RGB images from 0 to 255, whose sides are multiples of 32, and gives the left one's disparity."""

    def __init__(self, iterations: int = 32) -> None:
        super().__init__()
        self.iterations = iterations
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("deviation", 255 * torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))
        self.transformer, self.feature_decoder, self.depth_decoder = Transformer(), Decoder(), Decoder()
        self.depth_head = nn.Sequential(conv(DECODER_WIDTH, 32), conv(32, 32), nn.ReLU(), conv(32, 1, 1), nn.ReLU())
        self.matching, self.matching_adapter = trunk(nn.InstanceNorm2d), adapter(nn.InstanceNorm2d)
        self.matching_exit = conv(HIDDEN, 256, 1)
        self.contexts = nn.ModuleList(ContextLevel(level) for level in range(3))
        self.scale_update, self.additive_update = Update(5 * len(SCALES)), Update(18)
        self.mask = nn.Sequential(conv(HIDDEN, 256), nn.ReLU(), conv(256, 144, 1))

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        count, height, width = int(left.shape[0]), int(left.shape[2]) // 4, int(left.shape[3]) // 4
        images = (torch.cat([left, right]) - self.mean) / self.deviation
        taps = self.transformer(images)
        fused, maps = self.feature_decoder(taps)
        depth = self.depth_head(self.depth_decoder([tap[:count] for tap in taps])[0]).float()
        disparity = depth / (depth.amax((2, 3), keepdim=True) + 1e-8) * (width / 2) + 0.01

        features = self.matching_exit(self.matching(images) + self.matching_adapter(fused))
        volume = features[:count].permute(0, 2, 3, 1) @ features[count:].permute(0, 2, 1, 3)
        volume = volume.float().reshape(-1, 1, 1, width) / 16
        pyramid = [volume, functional.avg_pool2d(volume, (1, 2))]
        x, states, offsets = images[:count], [], []
        for level, features in zip(self.contexts, maps, strict=False):
            x, state, gates = level(x, features[:count])
            states.append(state)
            offsets.append(gates)

        columns = torch.arange(width, device=left.device, dtype=torch.float32)
        for iteration in range(self.iterations):
            if iteration < min(SCALE_ITERATIONS, self.iterations // 2):
                lookup = torch.cat([look_up(volume, columns - scale * disparity, 2) for scale in SCALES], 1)
                disparity = disparity * (self.scale_update(states, offsets, lookup, disparity) / 4).exp().clamp(max=6)
            else:
                lookup = torch.cat([look_up(v, (columns - disparity) / 2**i, 4) for i, v in enumerate(pyramid)], 1)
                disparity = disparity + self.additive_update(states, offsets, lookup, disparity).clamp(-8, 8)

        weights = (0.25 * self.mask(states[0])).float().view(count, 1, 9, 4, 4, height, width).softmax(2)
        around = functional.unfold(4 * disparity, 3, padding=1).view(count, 1, 9, 1, 1, height, width)
        return (weights * around).sum(2).permute(0, 1, 4, 2, 5, 3).reshape(count, 1, 4 * height, 4 * width)


@torch.no_grad()  # type: ignore[untyped-decorator]
def seeded(iterations: int = 32) -> DefomStereo:
    """Its convolutions keep the size of their inputs, and its steps are small, so the iterations stay stable."""
    torch.manual_seed(0)
    model: DefomStereo = DefomStereo(iterations).eval()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    model.depth_head[3].weight.abs_()
    for update in (model.scale_update, model.additive_update):
        update.head[2].weight *= 0.2
        # The disparity is some tens of pixels, where all other inputs are about 1.
        update.of_disparity[0].weight *= 0.02
        for gate in update.grus[0].children():
            gate.weight[:, 2 * HIDDEN - 1] *= 0.02
    return model


def load(path: Path, iterations: int = 32) -> DefomStereo:
    model: DefomStereo = DefomStereo(iterations).eval()
    model.load_state_dict(torch.load(path, weights_only=True))
    return model
