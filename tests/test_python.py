"""The Python package, without PyTorch."""

import gc
import json
import logging
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from PIL import Image

import kiln
from kit import DEVICE, ROOT, assert_close, element_types, gaussian, make_model, pinned, referee, rel, save_model

TEXT = """(float[N,64] x, float[N,32] file) => (float[N,32] y, int64[N,1] best) {
    p = MatMul(x, w)  r = Relu(p)  q = MatMul(r, v)  y = Add(q, file)  best = ArgMax<axis=1>(file) }"""


def batch(seed=0, size=4):
    return {"x": gaussian(size, 64, seed=seed), "file": gaussian(size, 32, seed=seed)}


@pytest.fixture
def model(tmp_path):
    return save_model(make_model(TEXT, {"w": gaussian(64, 64), "v": gaussian(64, 32)}), tmp_path / "model.onnx")


class Foreign:
    """A tensor that offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Reader:
    def __init__(self, batches):
        self.batches = iter(batches)

    def get_next(self):
        return next(self.batches, None)


def test_importing_needs_neither_pytorch_nor_ray():
    code = "import sys, kiln; kiln.compile, kiln.Input([1]); assert not {'torch', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert set(kiln.__all__) == pinned("python")
    assert f'version = "{kiln.__version__}"' in (ROOT / "pyproject.toml").read_text()


def test_an_engine_lists_its_ports_and_runs_however_it_is_called(model, tmp_path):
    low, high = {"x": (1, 64), "file": (1, 32)}, {"x": (8, 64), "file": (8, 32)}
    path = kiln.build(model, str(tmp_path / "model.kiln"), min_shapes=low, max_shapes=high, device=DEVICE)
    assert path == tmp_path / "model.kiln"
    engine, inputs = kiln.load(path.read_bytes(), device=DEVICE), batch()
    assert engine.inputs[0] == kiln.Port("x", "float32", (-1, 64), (1, 64), (8, 64), (8, 64))
    assert [(port.name, port.dtype) for port in engine.outputs] == [("y", "float32"), ("best", "int64")]
    x, file = inputs.values()
    engine.context.warm_up(high)
    for outputs in (
        engine(x, file),
        engine(inputs),
        engine(x, file=file),
        engine.run([x.tolist(), np.asfortranarray(file).astype(">f8")], graph=False),
        engine.create_context().run([Foreign(x), Foreign(file)]),
    ):
        assert_close(outputs, referee(model, inputs))
    assert engine(batch(size=0))["y"].shape == (0, 32)
    assert [kernel.kind for kernel in engine.profile(inputs)].count("matmul") == 2


def test_outputs_can_go_into_the_callers_tensors(model):
    engine, room = kiln.load(model, device=DEVICE), np.zeros((4, 32), np.float32)
    engine.run([Foreign(each) for each in batch().values()], out={"y": Foreign(room)})
    assert rel(room, referee(model, batch())["y"]) < 1e-5
    for wrong in ({"y": np.zeros((32, 4), np.float32).T}, {"y": room[:2]}, {"y": room.astype(float)}, {"z": room}):
        with pytest.raises(ValueError, match="out"):
            engine.run(batch(), out=wrong)


def test_bad_tensors_are_named(model):
    engine, (x, file) = kiln.load(model, device=DEVICE), batch().values()
    for inputs, words in (
        ([x], "1 were given"),
        ({"x": x, "z": file}, "'z'"),
        ([Foreign(x[:, ::2]), Foreign(file)], "contiguous"),
        ([Foreign(x.astype(float)), Foreign(file)], "float64 was given"),
        ([x[:, :9], file], '"x"'),
    ):
        with pytest.raises(kiln.KilnError, match=words):
            engine.run(inputs)


def test_types_that_numpy_lacks_and_integers_that_do_not_fit():
    text = "(bfloat16[3] x, uint8[3] n) => (bfloat16[3] y) { f = Cast<to=16>(n)  y = Add(x, f) }"
    engine = kiln.load(make_model(text).SerializeToString(), device=DEVICE)
    y = engine([0.5, 1, 2], [1, 2, 3])["y"]
    assert (y.dtype, y.tolist()) == (ml_dtypes.bfloat16, [1.5, 3, 5])
    with pytest.raises(ValueError, match="cannot hold"):
        engine([0, 0, 0], [1, 2, 300])


def test_an_engine_in_a_cycle_outlasts_its_contexts(model):
    engine = kiln.load(model, device=DEVICE)
    engine.cycle, watched = (engine, engine.context, engine.create_context()), weakref.ref(engine)
    del engine
    gc.collect()
    assert watched() is None


def test_threads_share_an_engine(model):
    engine, batches = kiln.load(model, device=DEVICE), [batch(seed, seed % 5 + 1) for seed in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for together, inputs in zip(list(pool.map(engine, batches)), batches, strict=True):
            assert_close(together, engine(inputs), 0)


def test_data_of_every_kind_calibrates_alike(model, tmp_path):
    batches = [batch(seed) for seed in range(3)]
    kinds = [
        batches,
        Reader(batches),
        (each | {"labels": ["cat"]} for each in batches),
        ((each["x"], Foreign(each["file"]), "label") for each in batches),
    ]
    files = {kiln.quantize(model, tmp_path / "q.onnx", kiln.QuantizeConfig(), data=d).read_bytes() for d in kinds}
    assert len(files) == 1
    assert kiln.quantize(model, tmp_path / "q.onnx", data=batch(size=8)).read_bytes() not in files
    for data, words in ((kinds[2], "no batches"), ([{"x": 1}], "lacks"), (3, "iterable"), ([("a", "b")], "numbers")):
        with pytest.raises(ValueError, match=words):
            kiln.quantize(model, tmp_path / "q.onnx", precision="int8", data=data)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (kiln.AutocastConfig, {"precision": "int8"}),
        (kiln.AutocastConfig, {"keep_io_types": "no"}),
        (kiln.AutocastConfig, {"colour": 1}),
        (kiln.QuantizeConfig, {"smoothing": 2}),
        (kiln.BuildConfig, {"route": "-colour=red"}),
        (kiln.BuildConfig, {"max_error": {"closeness": 1}}),
        (kiln.TuneConfig, {"search": "slow"}),
        (kiln.BenchConfig, {"shapes": {"x": (-1, 2)}}),
    ],
)
def test_bad_settings_fail_when_they_are_made(kind, settings):
    with pytest.raises(ValueError, match=next(iter(settings)).replace("_", ".")):
        kind.from_dict(settings)


def test_autocast_takes_a_config_and_keywords_win(model, tmp_path, caplog):
    config, reports = kiln.AutocastConfig.from_dict({"keep_io_types": False}), []
    with caplog.at_level(logging.INFO, "kiln"):
        path = kiln.autocast(model, tmp_path / "half.onnx", config, on_report=reports.append)
    assert element_types(onnx.load(path))["x"] == onnx.TensorProto.FLOAT16
    assert reports[0]["precision"] == "fp16"
    assert {record.levelname for record in caplog.records} == {"INFO", "WARNING"}
    kiln.autocast(model, path, config, keep_io_types=True, data=[batch()])
    assert element_types(onnx.load(path))["x"] == onnx.TensorProto.FLOAT
    assert kiln.compare(path, model, data=batch())["check"]["passed"]


def test_failures_are_runtime_errors_with_their_report(model, tmp_path):
    with pytest.raises(RuntimeError, match=r"absent\.onnx"):
        kiln.load(tmp_path / "absent.onnx")
    with pytest.raises(kiln.CheckMissedError) as raised:
        kiln.build(model, tmp_path / "out", precision="fp8", data=batch(), max_error={"y:rel": 1e-9})
    assert not raised.value.report["check"]["passed"]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "precision"), [("default", "int8"), ("default", "fp8"), ("huggingface/vit/ptq/fp8", "fp8")]
)
def test_a_loaded_recipe_is_the_built_in_one_until_it_is_edited(name, precision, model, tmp_path):
    def quantized(**options):
        return kiln.quantize(model, tmp_path / "q.onnx", data=batch(size=8), **options).read_bytes()

    recipe = kiln.load_recipe(name, precision)
    assert quantized(recipe=recipe) == quantized(recipe=name, precision=precision)
    recipe["quant_cfg"]["*weight_quantizer"]["axis"] = 0 if name != "default" else None
    assert quantized(recipe=recipe) != quantized(recipe=name, precision=precision)


def test_tuning_benching_and_repairing(model, tmp_path):
    config = kiln.TuneConfig(routes="-fuse=[on|off]", cache=tmp_path / "cache.jsonl", trial_time=0.01, duration=0.01)
    assert kiln.list_routes(model, config) == ["-fuse=on", "-fuse=off"]
    engine = kiln.tune(model, tmp_path / "best.kiln", config, data=iter([batch()]), device=DEVICE)
    kiln.tune(model, engine, config, data=[batch()], resume=True, device=DEVICE)
    assert [json.loads(line).get("iter") for line in config.cache.read_text().splitlines()] == [None, 0, 1]
    assert "-fuse" in [knob["option"] for knob in kiln.knobs()["tuner_options"]]
    timed = kiln.bench(engine, kiln.BenchConfig(warm_up=0, duration=0.01, profile=True), device=DEVICE)
    assert len(timed["profile"]) == len(kiln.inspect(engine)["kernels"])
    uint8 = kiln.quantize(model, tmp_path / "uint8.onnx", precision="int8", asymmetric=True, data=batch(size=8))
    assert kiln.inspect(kiln.repair(uint8, tmp_path / "int8.onnx", data=batch(size=8)), tensorrt=True)["tensorrt"] == []


def test_ctrl_c_stops_a_job_that_other_threads_ran_beside(model):
    code = f"""
import os, signal, threading, time, kiln

def interrupt():
    while not any(thread.name.startswith("kiln") for thread in threading.enumerate()):
        time.sleep(0.01)
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
threading.Thread(target=interrupt).start()
kiln.bench({str(model)!r}, duration=86400)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.stderr.endswith("KeyboardInterrupt\n")


def test_how_photos_are_scaled_is_not_guessed(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    model = save_model(make_model("(float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    with pytest.raises(kiln.UsageError, match="does not guess"):
        kiln.build(model, tmp_path / "m.kiln", data=tmp_path / "a.png")
    kiln.build(model, tmp_path / "m.kiln", data=tmp_path / "a.png", scale="1/255")


def test_an_engine_takes_new_weights(tmp_path):
    text, batches = "(float[N,8] x) => (float[N,8] y) { y = MatMul(x, w) }", [gaussian(4, 8)]
    old, new = (save_model(make_model(text, {"w": gaussian(8, 8, seed=i)}), tmp_path / f"{i}.onnx") for i in (1, 2))
    engine = kiln.build(old, tmp_path / "old.kiln", device=DEVICE)
    refitted = kiln.load(kiln.refit(engine, new, tmp_path / "new.kiln", data=batches, device=DEVICE), device=DEVICE)
    assert rel(refitted(x=batches[0])["y"], batches[0] @ gaussian(8, 8, seed=2)) < 1e-5


def test_a_choice_gives_the_options_that_build_it(model, tmp_path):
    batches = [batch() for _ in range(2)]
    report = kiln.choose(model, data=batches, precisions=["fp16", "bf16"], max_error={"rel": 2e-3}, duration=0.01)
    assert report["precisions"][0]["outcome"] == "passed"
    engine = kiln.build(model, tmp_path / "chosen.kiln", data=batches, **report["options"])
    assert kiln.inspect(engine)["precision"] == report["choice"]
