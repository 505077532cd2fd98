"""The kinds of network that people deploy, at the sizes that they run them, with seeded weights.

Each entry makes a module and its inputs on PyTorch's default device.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.zoo.modules import Call, UNet3d, esrgan

Network = tuple[nn.Module, tuple[Tensor, ...]]


def images(batch: int, side: int) -> tuple[Tensor]:
    return (torch.randn(batch, 3, side, side),)


def padded_tokens(batch: int, length: int) -> tuple[Tensor, Tensor]:
    lengths = torch.randint(length // 2, length + 1, (batch, 1))
    return torch.randint(5, 30000, (batch, length)), (torch.arange(length) < lengths).long()


def from_timm(name: str, batch: int, side: int) -> Network:
    import timm

    return timm.create_model(name), images(batch, side)


def from_transformers(model: str, config: str, **settings: Any) -> nn.Module:
    import transformers

    return getattr(transformers, model)(getattr(transformers, config)(**settings))


def text_encoder(model: nn.Module, batch: int, length: int) -> Network:
    return Call(model, lambda m, ids, mask: m(input_ids=ids, attention_mask=mask).last_hidden_state), padded_tokens(
        batch, length
    )


def yolo11_s() -> Network:
    os.environ["YOLO_OFFLINE"] = "1"
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolo11s.yaml", verbose=False)
    model.model[-1].export, model.model[-1].format = True, "onnx"
    return model, images(16, 640)


def rt_detr() -> Network:
    model = from_transformers("RTDetrV2ForObjectDetection", "RTDetrV2Config", num_labels=80)
    return Call(model, lambda m, x: m(x)[:2]), images(8, 640)


def depth_anything() -> Network:
    model = from_transformers("DepthAnythingForDepthEstimation", "DepthAnythingConfig")
    model.head.activation2 = nn.Identity()  # with seeded weights the last ReLU would zero every pixel
    return Call(model, lambda m, x: m(x).predicted_depth), images(4, 518)


def segformer_b2() -> Network:
    model = from_transformers(
        "SegformerForSemanticSegmentation",
        "SegformerConfig",
        hidden_sizes=[64, 128, 320, 512],
        depths=[3, 4, 6, 3],
        decoder_hidden_size=768,
        num_labels=150,
    )
    return Call(model, lambda m, x: m(x).logits), images(8, 512)


def deeplab_v3() -> Network:
    import torchvision

    return Call(
        torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None), lambda m, x: m(x)["out"]
    ), images(8, 520)


def bilstm() -> Network:
    model = nn.ModuleList([nn.LSTM(512, 256, 2, batch_first=True, bidirectional=True), nn.Linear(512, 96)])
    return Call(model, lambda m, x: m[1](m[0](x)[0])), (torch.randn(32, 200, 512),)


def whisper_encoder() -> Network:
    model = from_transformers(
        "WhisperModel",
        "WhisperConfig",
        d_model=768,
        encoder_layers=12,
        encoder_attention_heads=12,
        encoder_ffn_dim=3072,
        decoder_layers=1,
        decoder_attention_heads=12,
    ).encoder
    return Call(model, lambda m, x: m(x).last_hidden_state), (torch.randn(8, 80, 3000),)


def hifi_gan() -> Network:
    return from_transformers("SpeechT5HifiGan", "SpeechT5HifiGanConfig", initializer_range=0.02), (
        torch.randn(8, 600, 80),
    )


def bert_large() -> Network:
    return text_encoder(
        from_transformers(
            "BertModel",
            "BertConfig",
            hidden_size=1024,
            num_hidden_layers=24,
            num_attention_heads=16,
            intermediate_size=4096,
        ),
        32,
        384,
    )


def qwen3(model: str) -> nn.Module:
    return from_transformers(
        model,
        "Qwen3Config",
        hidden_size=1024,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        intermediate_size=3072,
        tie_word_embeddings=True,
    )


def qwen3_prefill() -> Network:
    return Call(qwen3("Qwen3Model"), lambda m, ids: m(ids, use_cache=False).last_hidden_state), (
        torch.randint(30000, (2, 4096)),
    )


def qwen3_step() -> Network:
    """One token after 1,024, with the cache going in and out as exporters write it."""
    import transformers

    def step(model: nn.Module, ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache(config=model.config)
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(ids, past_key_values=cache, use_cache=True).logits
        return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

    return Call(qwen3("Qwen3ForCausalLM"), step), (
        torch.randint(30000, (1, 1)),
        *(torch.randn(1, 8, 1024, 128) for _ in range(56)),
    )


def sd_unet() -> Network:
    import diffusers

    model = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    return Call(model, lambda m, *x: m(*x).sample), (
        torch.randn(2, 4, 64, 64),
        torch.tensor([500, 500]),
        torch.randn(2, 77, 768),
    )


def vae_decoder() -> Network:
    import diffusers

    model = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
    )
    return model.decoder, (torch.randn(1, 4, 64, 64),)


def dit_xl() -> Network:
    import diffusers

    model = diffusers.DiTTransformer2DModel(sample_size=64, num_layers=14)
    return (
        Call(model, lambda m, x, t, c: m(x, t, c).sample),
        (torch.randn(4, 4, 64, 64), torch.tensor([500] * 4), torch.randint(1000, (4,))),
    )


# Those that take longest to export come first.
ZOO: dict[str, Callable[[], Network]] = {
    "sd-unet": sd_unet,
    "rt-detr": rt_detr,
    "qwen3-step": qwen3_step,
    "qwen3-prefill": qwen3_prefill,
    "swin-t": lambda: from_timm("swin_tiny_patch4_window7_224", 64, 224),
    "sam-b": lambda: from_timm("samvit_base_patch16", 1, 1024),
    "yolo11-s": yolo11_s,
    "segformer-b2": segformer_b2,
    "dit-xl": dit_xl,
    "bert-large": bert_large,
    "depth-anything": depth_anything,
    "efficientnet-b0": lambda: from_timm("efficientnet_b0", 64, 224),
    "mobilenet-v3": lambda: from_timm("mobilenetv3_large_100", 64, 224),
    "convnext-t": lambda: from_timm("convnext_tiny", 64, 224),
    "vae-decoder": vae_decoder,
    "deeplab-v3": deeplab_v3,
    "unet-3d": lambda: (UNet3d(), (torch.randn(1, 1, 128, 128, 128),)),
    "esrgan": lambda: (esrgan(), images(1, 512)),
    "whisper-encoder": whisper_encoder,
    "hifi-gan": hifi_gan,
    "bilstm": bilstm,
}


@torch.no_grad()  # type: ignore[untyped-decorator]
def seeded(name: str) -> Network:
    """On the GPU. Batch norms get the statistics of the inputs, and scales that start at or near zero are woken."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, inputs = ZOO[name]()
    model, inputs = model.cuda(), tuple(x.cuda() for x in inputs)
    for part, parameter in model.named_parameters():
        if parameter.abs().max() < 1e-4:
            parameter.normal_(0.1 if part.endswith(("gamma", "weight")) and parameter.dim() == 1 else 0, 0.02)
    norms = [m for m in model.eval().modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
    model(*inputs)
    return model.eval(), inputs
