"""New weights in a built engine."""

import json
import shutil

import numpy as np
import pytest

from kit import (
    DEVICE,
    FIXTURES,
    assert_close,
    gaussian,
    kiln,
    kiln_json,
    make_model,
    referee,
    refusal,
    rel,
    run,
    run_batches,
    save_batches,
    save_model,
    unsanitized,
)

TEXT = """(float[N,256] x) => (float[N,256] y) {
    p = MatMul(x, u)  q = Add(p, b)  a = LeakyRelu<alpha=0.1>(q)  r = MatMul(a, v)  y = Tanh(r) }"""
INPUTS = {"x": gaussian(8, 256, seed=99)}
ON_DEVICE = f"--device={DEVICE}"


def network(seed, text=TEXT, **others):
    """Each seed has its own scale, so that old 8-bit scales would not do."""
    weights = {"u": gaussian(256, 256, scale=0.05 * 8**seed, seed=seed), "b": gaussian(256, seed=seed)}
    return make_model(text, weights | {"v": gaussian(256, 256, scale=0.03 / 8**seed, seed=seed + 9)} | others)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(network(0), "old.onnx")
    save_model(network(1), "new.onnx")
    save_batches([{"x": gaussian(32, 256, seed=seed)} for seed in range(4)], tmp_path / "data")


def refit(*options, model="new.onnx", status=0):
    return kiln_json("refit", "old.kiln", "--from", model, "-o", "new.kiln", ON_DEVICE, *options, status=status)


def error_from(model):
    return rel(run("new.kiln", INPUTS)["y"], referee(model, INPUTS)["y"])


def layout(engine):
    report = kiln_json("inspect", engine, ON_DEVICE)
    kernels = [[kernel.get(key) for key in ("kind", "precision", "tactic", "nodes")] for kernel in report["kernels"]]
    return [kernels, *(report[key] for key in ("operators", "route", "shapes", "target"))]


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ([], 1e-5),
        (["--precision=fp16", "--nodes-to-exclude=r", "--route=-fuse=off"], 2e-3),
        (["--precision=bf16", "--min-shapes=x:1x256", "--max-shapes=x:64x256"], 2e-2),
    ],
)
def test_floats_need_no_data(options, limit):
    kiln("build", "old.onnx", "--data=data", "-o", "old.kiln", *options)
    report = refit()
    assert (report["check"]["outcome"], report["has_new_kernels"]) == ("not checked", False)
    assert error_from("new.onnx") < limit
    assert layout("new.kiln") == layout("old.kiln")
    assert refit("--data=data")["check"]["passed"]


@pytest.mark.parametrize("options", [["--precision=int8"], ["--precision=fp8", "--rest=fp32"]])
def test_eight_bits_take_new_scales(options):
    kiln("build", "old.onnx", "--data=data", "-o", "old.kiln", *options)
    assert "give --data" in refusal("refit", "old.kiln", "--from=new.onnx", "-o", "new.kiln", status=2)
    report = refit("--data=data")
    assert (report["check"]["passed"], report["has_new_kernels"]) == (True, False)
    assert report["quantized_products"]
    assert error_from("new.onnx") < 0.08
    assert layout("new.kiln") == layout("old.kiln")


def test_a_refit_with_the_same_weights_and_data_gives_the_same_engine(tmp_path):
    kiln("build", "old.onnx", "--data=data", "--precision=int8", "-o", "old.kiln")
    refit("--data=data", model="old.onnx")
    assert (tmp_path / "new.kiln").read_bytes() == (tmp_path / "old.kiln").read_bytes()


def test_a_mix_and_a_recipe_outlive_their_files(tmp_path):
    mix = {"kiln_recipe": 1, "floats": "bf16", "layers": {"r": "fp8"}, "widened": ["y"]}
    (tmp_path / "mix.json").write_text(json.dumps(mix))
    kiln("build", "old.onnx", "--data=data", "--precision=auto", "--recipe=mix.json", "-o", "old.kiln")
    (tmp_path / "mix.json").unlink()
    assert refit("--data=data")["product_types"] == {"bf16": 1, "fp8": 1}
    assert layout("new.kiln") == layout("old.kiln")


def test_what_the_old_data_kept_in_fp32_stays_there(tmp_path):
    loud = save_batches([{"x": gaussian(32, 256, scale=3e4)}], tmp_path / "loud")
    assert kiln_json("build", "old.onnx", f"--data={loud}", "--precision=fp16", "-o", "old.kiln")["kept_in_fp32"]
    refit()
    assert layout("new.kiln") == layout("old.kiln")


def test_a_tuned_engine_can_be_refitted_and_so_can_the_result():
    tuning = ["--routes=-fuse=[on|off]", "--trial-time=0", "--duration=0", ON_DEVICE]
    kiln("tune", "old.onnx", "--data=data", "--precision=fp16", "-o", "old.kiln", *tuning)
    refit()
    shutil.move("new.kiln", "old.kiln")
    refit(model="old.onnx")
    assert error_from("old.onnx") < 2e-3


def test_a_static_export_is_freed_again():
    static = TEXT.replace("N,", "1,")
    save_model(network(0, static), "old.onnx")
    save_model(network(1, static), "static.onnx")
    kiln("build", "old.onnx", "--min-shapes=x:1x256", "--max-shapes=x:8x256", "-o", "old.kiln")
    refit(model="static.onnx")
    assert_close(run("new.kiln", INPUTS), referee("new.onnx", INPUTS))


def test_state_stays_state():
    text = "(float[4] x, float[4] sum) => (float[4] y, float[4] next) { next = Add(x, sum)  y = Mul(next, w) }"
    for seed, name in enumerate(("old.onnx", "new.onnx")):
        save_model(make_model(text, {"w": gaussian(4, seed=seed)}), name)
    kiln("build", "old.onnx", "--state=sum=next", "-o", "old.kiln")
    refit()
    _, second = run_batches("new.kiln", [{"x": np.ones(4, np.float32)}] * 2)
    assert rel(second["y"], 2 * gaussian(4, seed=1)) < 1e-6


@unsanitized
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_an_engine_for_a_gpu_needs_no_compiler(precision):
    kiln("build", "old.onnx", "--data=data", f"--precision={precision}", "--target=sm_90a", "-o", "old.kiln")
    without = {"KILN_NVRTC": "/no/such/library", "KILN_CACHE_DIR": ""}
    arguments = ["old.kiln", "--from=new.onnx", "--data=data", "--device=cpu", "-o", "new.kiln", "--json"]
    report = json.loads(kiln("refit", *arguments, env=without).stdout)
    assert (report["target"], report["has_new_kernels"]) == ("sm_90a", False)


@unsanitized
def test_weights_of_another_kind_get_their_kernels_and_a_warning():
    save_model(network(0, b=np.zeros(256, np.float32)), "old.onnx")
    kiln("build", "old.onnx", "--precision=fp16", "--target=sm_90a", "-o", "old.kiln")
    done = kiln("refit", "old.kiln", "--from=new.onnx", "--device=cpu", "-o", "new.kiln")
    assert "some kernels are new" in done.stderr
    assert error_from("new.onnx") < 2e-3


@pytest.mark.parametrize("options", [[], ["--data=data"]])
def test_weights_that_overflow_never_give_a_wrong_engine(options, tmp_path):
    linear = TEXT.replace("Tanh", "Neg")
    save_model(network(0, linear), "old.onnx")
    save_model(network(0, linear, u=gaussian(256, 256, scale=1e4)), "new.onnx")
    kiln("build", "old.onnx", "--data=data", "--precision=fp16", "-o", "old.kiln")
    if options:
        assert refit(*options)["kept_in_fp32"]
        assert error_from("new.onnx") < 2e-3
    else:
        assert "overflows" in refit(status=3)["check"]["summary"]
        assert not (tmp_path / "new.kiln").exists()


def test_the_engines_limit_holds_until_another_is_given():
    kiln("build", "old.onnx", "--data=data", "--precision=fp16", "--max-error=rel=2e-3", "-o", "old.kiln")
    save_model(network(0, b=gaussian(256, scale=300), v=gaussian(256, 256)), "new.onnx")
    assert "0.002" in refit("--data=data", status=3)["check"]["summary"]
    refit("--data=data", "--max-error=rel=0.5")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (network(1, TEXT.replace("Tanh", "Sigmoid")), 'node "y" (Sigmoid)'),
        (network(1, TEXT.replace("0.1", "0.2")), 'node "a" (LeakyRelu)'),
        (network(1, TEXT.replace("Add(p, b)", "Add(p, x)")), 'node "q" (Add)'),
        (network(1, b=gaussian(1, 256)), '"b", fp32 [1, 256]'),
        (network(1, TEXT.replace("x", "z")), 'input "z", fp32 [-1, 256] where the engine has input "x"'),
        (network(1, TEXT.replace("y) {", "y, float[N,256] r) {")), 'output "r" where the engine has nothing'),
    ],
)
def test_another_structure_is_refused_by_name(model, message):
    kiln("build", "old.onnx", "-o", "old.kiln")
    assert message in refusal("refit", "old.kiln", "--from", save_model(model, "other.onnx"), "-o", "new.kiln")


def test_wrong_files_are_refused(tmp_path):
    kiln("build", "old.onnx", "-o", "old.kiln")
    kept = {name: (tmp_path / name).read_bytes() for name in ("old.kiln", "new.onnx")}
    for arguments, message in [
        (["old.kiln", "-o", "x"], "--from"),
        (["old.onnx", "--from=new.onnx", "-o", "x"], "takes an engine"),
        (["old.kiln", "--from=old.kiln", "-o", "x"], "is an engine"),
        *((["old.kiln", "--from=new.onnx", "-o", name], name) for name in kept),
    ]:
        assert message in refusal("refit", *arguments, status=2)
    assert "use kiln build" in refusal("refit", FIXTURES / "format-1.kiln", "--from=new.onnx", "-o", "x")
    assert kept == {name: (tmp_path / name).read_bytes() for name in kept}
