"""What a long-lived program does to an engine: it overwrites files, forks, reuses memory and shares the cores."""

import mmap
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest

import kiln
from kit import DEVICE, KILN, ROOT, SMALL, assert_close, gaussian, make_model, referee, save_model

FAKE_GPU = {"LD_LIBRARY_PATH": str(Path(KILN).resolve().parent / "fake_cuda")}
FORKING = """
import os, signal, sys, numpy as np, kiln

def in_a_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
"""


def in_a_process(code, *arguments, env=None):
    """For what could hang or end the process. `code` may call in_a_child."""
    words = [sys.executable, "-c", FORKING + textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | (env or {}), timeout=120, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done


def residual():
    text = "(float[128,128] x) => (float[128,128] y, float[128,128] z) { p = MatMul(x, w)  y = Add(p, x)  z = Neg(x) }"
    return make_model(text, {"w": gaussian(128, 128, scale=0.1)})


# ---- Files ----


@pytest.mark.parametrize("form", ["engine", "onnx", "external data"])
def test_a_loaded_engine_outlives_its_files(form, tmp_path):
    text = "(int64[N] ids) => (float[N,256] y) { e = Gather(table, ids)  y = MatMul(e, w) }"
    model = make_model(text, {"table": gaussian(1000, 256), "w": gaussian(256, 256)})
    np.savez(tmp_path / "data.npz", ids=(ids := np.arange(0, 1000, 50)), **referee(model, {"ids": ids}))
    path = tmp_path / "files" / "model"
    path.parent.mkdir()
    if form == "engine":
        kiln.build(save_model(model, tmp_path / "model.onnx"), path, device=DEVICE)
    else:
        onnx.save(model, path, "protobuf", save_as_external_data=form == "external data", location="weights")
    code = """
        from pathlib import Path
        engine, data = kiln.load(sys.argv[1], device=sys.argv[3]), np.load(sys.argv[2])
        for count, spoil in [(20, bytes), (20, lambda size: b"\\x40" * size), (7, lambda size: b"")]:  # 7 plans afresh
            for file in Path(sys.argv[1]).parent.iterdir():
                file.write_bytes(spoil(file.stat().st_size))
            np.testing.assert_allclose(engine(data["ids"][:count])["y"], data["y"][:count], atol=1e-3)
    """
    in_a_process(code, path, tmp_path / "data.npz", DEVICE)


# ---- Forks ----


def test_the_cpu_works_with_all_its_threads_on_both_sides_of_a_fork(tmp_path):
    code = """
        engine, x = kiln.load(sys.argv[1], device="cpu", threads=3), np.ones((128, 128), np.float32)
        expected = engine(x)["y"]

        def serve(depth):
            for each in (engine, kiln.load(sys.argv[1], device="cpu", threads=3)):
                assert np.array_equal(each(x)["y"], expected)
            if depth:
                in_a_child(lambda: serve(depth - 1))

        serve(2)
        serve(0)
    """
    in_a_process(code, save_model(residual(), tmp_path / "model.onnx"))


@pytest.fixture(scope="module")
def gpu_engine(tmp_path_factory):
    path = tmp_path_factory.mktemp("serving") / "small.kiln"
    return kiln.build(SMALL, path, target="sm_90a", shapes="1x32x4x4")


def test_the_gpu_refuses_a_forked_child_and_goes_on_in_the_parent(gpu_engine):
    code = """
        import gc, pytest
        engine, x = kiln.load(sys.argv[1], device="cuda"), np.ones((1, 32, 4, 4), np.float32)
        context = engine.context

        def serve():
            global engine, context
            for call in (lambda: engine(x), engine.create_context, context.wait, lambda: context.warm_up([x.shape]),
                         lambda: kiln.load(sys.argv[1], device="cuda")):
                with pytest.raises(kiln.KilnError, match="forked"):
                    call()
            del engine, context
            gc.collect()
            assert kiln.load(sys.argv[1]).gpu is None

        in_a_child(serve)
        context.wait()
    """
    done = in_a_process(code, gpu_engine, env=None if DEVICE == "cuda" else FAKE_GPU)
    assert "runs on the CPU" in done.stderr and "forked" in done.stderr


def test_an_engine_for_a_gpu_says_why_it_runs_on_the_cpu(gpu_engine):
    def log(engine, *options):
        words = [KILN, "bench", engine, "--warm-up", "0", "--duration", "0", *options]
        env = os.environ | FAKE_GPU | {"FAKE_CUDA_VERSION": "11080"}
        return subprocess.run(words, capture_output=True, text=True, env=env, check=True).stderr

    assert "built for sm_90a, but runs on the CPU: the NVIDIA driver is for CUDA 11.8" in log(gpu_engine)
    assert "runs on the CPU" not in log(gpu_engine, "--device", "cpu") + log(SMALL)


# ---- Busy cores ----


@pytest.mark.parametrize("instructions", ["ALL", "AVX2", "SSE41"])
def test_a_team_that_shrinks_on_a_crowded_core_gives_the_same_bits(instructions, tmp_path):
    text = """(float[2,3,30,30] x) => (float[] y) {
        a = Conv<pads=[1,1,1,1]>(x, stem)  b = Conv(a, point)  c = Conv<group=4, strides=[2,2]>(b, grouped)
        d = Conv<dilations=[2,2]>(c, full)  e = Reshape(d, rows)  f = MatMul(e, matrix)  t = Transpose(f)
        g = MatMul(t, f)  y = Tanh(g) }"""
    shapes = {"stem": (48, 3, 3, 3), "point": (72, 48, 1, 1), "grouped": (20, 18, 3, 3), "full": (64, 20, 3, 3)}
    weights = {name: gaussian(*shape, scale=0.1) for name, shape in (shapes | {"matrix": (200, 96)}).items()}
    model = make_model(text, weights | {"rows": np.int64([-1, 200])})
    model.graph.output[0].type.tensor_type.ClearField("shape")
    x = gaussian(2, 3, 30, 30, scale=0.1)
    np.savez(tmp_path / "data.npz", x=x, **referee(model, {"x": x}))
    code = """
        import time
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        engine, data = kiln.load(sys.argv[1], device="cpu", threads=6), dict(np.load(sys.argv[2]))
        first, end = engine(data["x"])["y"], time.monotonic() + 0.3
        np.testing.assert_allclose(first, data["y"], atol=1e-4)
        while time.monotonic() < end:
            assert np.array_equal(engine(data["x"])["y"], first)
    """
    files = save_model(model, tmp_path / "model.onnx"), tmp_path / "data.npz"
    in_a_process(code, *files, env={"DNNL_MAX_CPU_ISA": instructions})


# ---- The caller's memory ----


def test_an_output_may_not_overlap_an_input_or_another_output():
    engine, memory = kiln.load(residual().SerializeToString(), device=DEVICE), gaussian(3 * 128, 128)
    before, x, shifted, apart = memory.copy(), memory[:128], memory[127:255], memory[128:256]
    for out, words in [
        ({"y": x}, 'output "y" overlaps input "x"'),
        ({"z": shifted}, 'output "z" overlaps input "x"'),
        ({"y": apart, "z": memory[255:383]}, "overlaps output"),
    ]:
        with pytest.raises(kiln.UsageError, match=words):
            engine.run(x, out=out)
        np.testing.assert_array_equal(memory, before)
    assert_close(engine.run(x, out={"y": apart, "z": memory[256:]}), referee(residual(), {"x": x}))


def test_an_output_may_not_be_read_only():
    engine, x = kiln.load(residual().SerializeToString(), device=DEVICE), gaussian(128, 128)
    flagged, constant = np.zeros_like(x), bytes(x.nbytes)
    flagged.flags.writeable = False
    # This one claims to be writable, so only the library can tell.
    pages = np.frombuffer(mmap.mmap(-1, x.nbytes, prot=mmap.PROT_READ), np.float32)
    interface = {"shape": x.shape, "typestr": "<f4", "data": (pages.ctypes.data, False), "version": 3}
    disguised = np.asarray(type("Disguise", (), {"__array_interface__": interface})())
    for room in (flagged, memoryview(constant).cast("f", x.shape), disguised):
        with pytest.raises(kiln.UsageError, match="read-only"):
            engine.run(x, out={"y": room})
    assert not flagged.any() and not any(constant)


@pytest.mark.parametrize(
    ("kind", "fits", "too_large"),
    [
        ("float16", 65504.0, 1e5),
        ("float16", 60000, -70000),
        ("float", -3e38, 1e39),
        ("bfloat16", 3e38, 1e39),
        ("float8e4m3fn", 448.0, 500.0),
        ("int32", 5.0, 1e10),
    ],
)
def test_a_number_too_large_for_its_input_is_an_error(kind, fits, too_large):
    model = make_model(f"({kind}[N] x) => (double[N] y) {{ y = Cast<to=11>(x) }}", opset=21)
    engine = kiln.load(model.SerializeToString(), device=DEVICE)
    assert engine([1, fits])["y"][1] == pytest.approx(fits, 1e-2)
    with pytest.raises(kiln.UsageError, match="cannot hold"):
        engine([1, too_large])
    if kind.endswith("16"):
        assert np.isinf(engine([np.inf])["y"]).all() and np.isnan(engine([np.nan])["y"]).all()
