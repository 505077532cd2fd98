"""Modules and recipes from the real ModelOpt, and a real diffusers pipeline. Both go in a folder of their own."""

import importlib
import inspect
import subprocess
import sys

import pytest
import torch
import transformers
import yaml
from torch import nn

import kiln
from examples import vit
from kit import DEVICE, ROOT
from torch_kit import error, places, randn, seeded  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")
# With no dependencies but these: the rest are kiln's own, or belong to extras that bring TensorRT.
PACKAGES = "nvidia-modelopt~=0.49.0 antlr4-python3-runtime~=4.9.3 nvidia-ml-py omegaconf pulp<4"
PACKAGES += " diffusers~=0.44.0 importlib_metadata zipp"
FOLDER = ROOT / "build" / "modelopt"


@pytest.fixture(scope="module", autouse=True)
def installed():
    if not FOLDER.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*install, "--target", FOLDER, *PACKAGES.split()], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(FOLDER)])
        if not hasattr(torch.jit, "script"):  # ModelOpt decorates functions with it
            patch.setattr(torch.jit, "script", lambda function: function, raising=False)
        yield


@pytest.fixture
def mtq():
    return importlib.import_module("modelopt.torch.quantization")


def recipe_named(name):
    return importlib.import_module("modelopt.recipe").load_recipe(name)


def config_named(mtq, name):
    return getattr(mtq, name) if name.isupper() else recipe_named(name).quantize.model_dump()


def product_types(compiled, x):
    kernels = []
    compiled.enable_profiling(kernels.append)
    compiled(x)
    return {kernel.precision for kernel in kernels if kernel.kind in ("conv", "matmul")}, kernels


def resnet_18():
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic", "num_labels": 16}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


def small_resnet():
    sizes = {"embedding_size": 32, "hidden_sizes": [32, 64], "depths": [1, 1], "layer_type": "basic", "num_labels": 16}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


def eager_vit():
    return vit.seeded_small("eager", "gelu", 1)


def fused_vit():
    return vit.seeded_small("sdpa", "gelu", 1)


@pytest.mark.parametrize(
    ("make", "name", "products"),
    [
        (resnet_18, "INT8_DEFAULT_CFG", "int8"),
        (small_resnet, "FP8_DEFAULT_CFG", "fp8"),
        (fused_vit, "INT8_SMOOTHQUANT_CFG", "int8"),
        (fused_vit, "model_type/vit/ptq/fp8", "fp8"),
        (eager_vit, "model_type/vit/ptq/fp8", "fp8"),
        (fused_vit, "FP8_PER_CHANNEL_PER_TOKEN_CFG", None),
    ],
)
def test_a_quantized_network_is_one_engine_that_matches_the_simulation(make, name, products, mtq):
    model, x = make().eval(), torch.randn(9, 3, 32, 32)
    exact = model(x).logits
    mtq.quantize(model, config_named(mtq, name), lambda each: each(torch.randn(8, 3, 32, 32)))
    simulated = model(x).logits
    images = kiln.Input(min_shape=(1, 3, 32, 32), opt_shape=(4, 3, 32, 32), max_shape=(16, 3, 32, 32))
    compiled = kiln.compile(model, [images])
    assert places(compiled) == ["kiln"]
    # A value that lies between two codes may round either way, and spoil the rest of its sample.
    errors = sorted(map(error, compiled(x).logits, simulated))
    assert errors[len(errors) // 2] < 1e-5 < error(simulated, exact) / 100
    assert errors[-1] < 2 * error(simulated, exact)
    if products:
        assert product_types(compiled, x)[0] == {products}


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 1e-3), (torch.bfloat16, 8e-3)])
@pytest.mark.parametrize(("num_bits", "products"), [(8, "int8"), ((4, 3), "fp8")])
def test_a_16_bit_layer_gets_the_same_codes(dtype, limit, num_bits, products, mtq):
    layer, x = nn.Sequential(nn.Conv2d(32, 32, 3)).to(dtype), torch.randn(2, 32, 8, 8).to(dtype)
    layer[0].weight[0] = 0
    layer[0].weight[1] *= 1e-4
    formats = {"*weight_quantizer": {"axis": 0, "narrow_range": True}, "*input_quantizer": {"axis": None}}
    rules = [{"quantizer_name": name, "cfg": own | {"num_bits": num_bits}} for name, own in formats.items()]
    mtq.quantize(layer, {"quant_cfg": rules, "algorithm": "max"}, lambda each: each(x))
    compiled = kiln.compile(layer, x)
    assert error(compiled(x), layer(x)) < limit
    assert product_types(compiled, x)[0] == {products}


def test_attention_runs_in_fp8(mtq):
    model, x = fused_vit().eval().half(), torch.randn(8, 3, 32, 32).half()
    mtq.quantize(model, config_named(mtq, "model_type/vit/ptq/fp8"), lambda each: each(x))
    _, kernels = product_types(kiln.compile(model, x), x)
    assert [kernel.precision for kernel in kernels if kernel.kind == "attention"] == ["fp8"]


@pytest.mark.parametrize(
    ("name", "dtype"), [("INT8_DEFAULT_CFG", torch.int8), ("FP8_DEFAULT_CFG", torch.float8_e4m3fn)]
)
def test_torch_tensorrts_way_through_an_exported_program(name, dtype, mtq):
    model, x = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Flatten(), nn.Linear(128, 32)), torch.randn(4, 32, 4, 4)
    mtq.quantize(model, getattr(mtq, name), lambda each: each(x))
    with importlib.import_module("modelopt.torch.quantization.utils").export_torch_mode():
        program = torch.export.export(model, (x,), strict=False)
        compiled = kiln.compile(program, inputs=[x], enabled_precisions={dtype}, min_block_size=1)
    assert places(compiled) == ["kiln"]
    assert error(compiled(x), model(x)) < 1e-5


@pytest.mark.parametrize("name", ["model_type/vit/ptq/fp8", "timm/resnet/ptq/int8", "general/ptq/fp8_default-kv_fp8"])
def test_a_recipe_means_the_same_as_a_file_an_object_and_a_dump(name, mtq, tmp_path):
    source = vit.export(eager_vit(), tmp_path / "vit.onnx", "dynamo", 32)
    recipe, data = recipe_named(name), [torch.randn(8, 3, 32, 32)]
    (tmp_path / "dump.yaml").write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
    (tmp_path / "moved.yaml").write_bytes((shipped := FOLDER / "modelopt_recipes" / f"{name}.yaml").read_bytes())
    spellings = [shipped, tmp_path / "moved.yaml", tmp_path / "dump.yaml", recipe, recipe.quantize.model_dump()]
    models = {
        kiln.quantize(source, tmp_path / "out.onnx", recipe=each, data=data, max_error="none").read_bytes()
        for each in spellings
    }
    assert len(models) == 1
    assert b"QuantizeLinear" in models.pop()


@pytest.mark.parametrize("name", ["FP8_DEFAULT_CFG", "INT8_DEFAULT_CFG", "INT8_SMOOTHQUANT_CFG"])
def test_the_built_in_configs_are_modelopts(name, mtq):
    assert kiln.load_recipe(name) == kiln.load_recipe(getattr(mtq, name))


def test_a_compiled_unet_goes_back_in_its_pipeline(tmp_path):
    diffusers = importlib.import_module("diffusers")
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    unet = diffusers.UNet2DConditionModel(
        8, block_out_channels=[32], layers_per_block=1, cross_attention_dim=16, **blocks
    )
    parts = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    pipeline = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(),
        unet=unet.eval(),
        scheduler=diffusers.DDIMScheduler(),
        requires_safety_checker=False,
        **parts,
    ).to(DEVICE)
    prompts = {
        "prompt_embeds": randn(1, 5, 16),
        "negative_prompt_embeds": randn(1, 5, 16),
        "latents": randn(1, 4, 8, 8),
    }

    def draw():
        return pipeline(**prompts, num_inference_steps=2, output_type="latent").images

    example = [randn(2, 4, 8, 8), torch.tensor(1).to(DEVICE), randn(2, 5, 16)]
    expected, compiled = draw(), kiln.compile(unet, example)
    for pipeline.unet in (compiled, kiln.load_module(compiled.save(tmp_path / "unet.pt"))):
        assert error(draw(), expected) < 1e-4
        assert pipeline.to(DEVICE).unet.config == unet.config
        assert type(pipeline.unet(*example)) is type(unet(*example))
        assert [*inspect.signature(pipeline.unet.forward).parameters] == [*inspect.signature(unet.forward).parameters]
