"""Sweeping routes. A stand-in for the worker makes trials crash, hang or go wrong, and sets their times."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import random_blocks
from kit import DEVICE, KILN, floats, gaussian, ints, kiln, kiln_json, make_model, referee, save_batches, save_model
from ranges import FAKE_COMPILER, NO_COMPILER
from test_decoding import layer

ROUTES = "-attention=[fused|decomposed] -fuse=[off|on] -merge-products=[on|off]"
WORKER = """#!{python} -S
import json, os, signal, subprocess, sys, time
script = json.load(open({script!r}))
route, command = sys.argv[sys.argv.index("--route") + 1].split(), [{kiln!r}, *sys.argv[1:]]
if sys.argv[1] != "build":
    os.execv(command[0], command)
print(*route, file=open({log!r}, "a"), flush=True)
effects = [effect for setting, effect in script.items() if setting in route]
if "crash" in effects:
    os.kill(os.getpid(), signal.SIGSEGV)
if "hang" in effects:
    time.sleep(100)
done = subprocess.run(command + [f"--reference={wrong}"] * ("wrong" in effects), capture_output=True)
report = json.loads(done.stdout)
report["latency_ms"] = {{"median": 10 + sum(effect for effect in effects if not isinstance(effect, str))}}
print(json.dumps(report))
sys.exit(done.returncode)
"""


def attention(seed=0, gain=1.0):
    return make_model(
        """(float[1,24,32] x) => (float[1,24,32] y) {
            q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  t = Transpose<perm=[0,2,1]>(k)
            s = MatMul(q, t)  p = Softmax(s)  a = MatMul(p, v)  r = Add(a, x)  y = Mul(r, gain) }""",
        {f"w{name}": gaussian(32, 32, scale=0.1, seed=seed + i) for i, name in enumerate("qkv")}
        | {"gain": floats(gain)},
    )


class Bench:
    def __init__(self, folder):
        self.folder, self.cache, self.engine = folder, folder / "sweep.jsonl", folder / "best.kiln"
        self.model = save_model(attention(), folder / "model.onnx")
        self.data = save_batches([{"x": gaussian(1, 24, 32)}], folder / "data")
        self.arguments = ["tune", self.model, "--data", self.data, "--cache", self.cache, "-o", self.engine]
        self.arguments += ["--trial-time", 0.01, "--duration", 0.05, "--device", DEVICE]
        paths = {"script": folder / "script.json", "log": folder / "log", "kiln": KILN}
        paths["wrong"] = save_model(attention(gain=2), folder / "wrong.onnx")
        (folder / "worker").write_text(WORKER.format(python=sys.executable, **{k: str(v) for k, v in paths.items()}))
        (folder / "worker").chmod(0o755)
        self.environment = {"KILN_WORKER": str(folder / "worker")}
        self.script({})

    def script(self, effects):
        (self.folder / "script.json").write_text(json.dumps(effects))
        (self.folder / "log").write_text("")

    def tune(self, *options, status=0):
        return json.loads(kiln(*self.arguments, *options, "--json", status=status, env=self.environment).stdout)

    def lines(self):
        return [json.loads(line) for line in self.cache.read_text().splitlines()]

    def builds(self):
        return len((self.folder / "log").read_text().splitlines())


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def initials(routes):
    """Such as "f+-" for fused, on, off."""
    letters = {"fused": "f", "decomposed": "d", "on": "+", "off": "-"}
    return " ".join("".join(letters[token.split("=")[1]] for token in route.split()) for route in routes)


def tried(report):
    assert [trial["iter"] for trial in report["trials"]] == list(range(len(report["trials"])))
    return initials(trial["build_route"] for trial in report["trials"])


# ---- Searches ----


@pytest.mark.parametrize(
    ("search", "effects", "order"),
    [
        ("fast", {}, "f++ f+- f-+ d++"),
        ("full", {}, "f-+ f-- f++ f+- d-+ d-- d++ d+-"),
        ("mixed", {"-attention=decomposed": -2, "-merge-products=off": -1}, "f++ f+- f-+ d++ d+-"),
        ("mixed", {"-attention=decomposed": -2, "-fuse=off": -0.01}, "f++ f+- f-+ d++"),
        ("mixed", {"-attention=decomposed": -2, "-fuse=off": "wrong", "-simplify=on": 0}, "f++ f+- f-+ d++"),
    ],
)
def test_trials_come_in_order(search, effects, order, bench):
    bench.script(effects)
    assert tried(bench.tune("--routes", ROUTES, "--search", search)) == order


def test_a_dry_run_lists_routes_from_a_file_saved_on_windows(bench):
    file = bench.folder / "routes.txt"
    file.write_bytes(b"\xef\xbb\xbf-attention=[ fused | decomposed ]\r\n-fuse=off\r\n")
    assert kiln("tune", bench.model, "--routes-file", file, "--dry-run").stdout.splitlines() == [
        "[0]:-attention=fused -fuse=off",
        "[1]:-attention=decomposed -fuse=off",
    ]


def test_with_no_expression_only_knobs_that_change_the_plan_vary(bench):
    routes = kiln_json("tune", bench.model, "--dry-run", "--device", "cpu", "--search", "fast")["routes"]
    assert routes[0] == "-attention=fused -merge-products=on"
    assert len(routes) == 3


# ---- Sites ----


def two_blocks(bench):
    """Each has two products to merge, and the second is the costlier."""
    text = """(float[1,24,32] x) => (float[4,24,64] y) {
        a = MatMul(x, wa)  b = MatMul(x, wb)  c = Concat<axis=0>(a, b)  d = MatMul(c, wd)  e = MatMul(c, we)
        y = Concat<axis=0>(d, e) }"""
    sizes = {"wa": (32, 48), "wb": (32, 48), "wd": (48, 64), "we": (48, 64)}
    weights = {name: gaussian(*size, scale=0.1, seed=i) for i, (name, size) in enumerate(sizes.items())}
    save_model(make_model(text, weights), bench.model)
    bench.arguments += ["--device", "cpu"]
    return [site["setting"] for site in bench.tune("--dry-run")["sites"]]


def product_widths(model, route):
    kernels = kiln_json("inspect", model, "--device", "cpu", "--route", route)["kernels"]
    return [kernel["shape"][-1] for kernel in kernels if kernel["kind"] == "matmul"]


def test_a_pin_changes_one_site_and_the_costliest_comes_first(bench):
    second, first = two_blocks(bench)
    assert product_widths(bench.model, "") == [96, 128]
    assert product_widths(bench.model, first) == [48, 48, 128]
    assert product_widths(bench.model, second) == [96, 64, 64]
    assert product_widths(bench.model, "-merge-products=off " + second.replace("=off", "=on")) == [48, 48, 128]


def test_a_search_of_sites_builds_on_what_helped_and_resumes(bench):
    second, first = two_blocks(bench)
    bench.script({second: -1, first: 1})
    on, off = "-merge-products=on", "-merge-products=off"
    order = [on, f"{on} {second}", f"{on} {second} {first}", f"{off} {second}"]
    assert [trial["build_route"] for trial in bench.tune()["trials"]] == order
    bench.cache.write_text("".join(bench.cache.read_text().splitlines(keepends=True)[:3]))
    bench.script({second: -1, first: 1})
    assert [trial["build_route"] for trial in bench.tune("--continue")["trials"]] == order
    assert all(second in line for line in (bench.folder / "log").read_text().splitlines())


def test_an_engine_keeps_its_pins(bench):
    _, first = two_blocks(bench)
    kiln("build", bench.model, "--device", "cpu", "--route", first, "-o", bench.engine)
    assert product_widths(bench.engine, "") == [48, 48, 128]


def test_a_resumed_sweep_keeps_the_knobs_that_it_began_with(bench):
    """They were chosen by the release that began it."""
    bench.tune("--routes", "-fuse=[on|off]")
    header, first, _ = bench.lines()
    header["options"] = [option for option in header["options"] if option[0] != "routes"]
    bench.cache.write_text(f"{json.dumps(header)}\n{json.dumps(first)}\n")
    assert tried(bench.tune("--continue")) == "+ -"


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ("-fuse@0000abcd=off", "whole model"),
        ("-merge-products@abc=off", "is no site"),
        ("-merge-products@0000abcd=never", "one of: on, off"),
        (" ".join(f"-effort@{site:08x}=5" for site in range(1, 34)), "at most 32"),
    ],
)
def test_a_bad_pin_is_refused(route, message, bench):
    assert message in kiln("inspect", bench.model, "--route", route, status=2).stderr


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (" ", "empty"),
        ("-fuse", "not of the form"),
        ("-kgen:codegen:cuda_tile=[0|1]", "the knobs are: simplify"),
        ("-fuse=x[on|off]", "nothing around"),
        ("-fuse=[on|off]x", "nothing around"),
        ("-fuse=[on|off", "nothing around"),
        ("-fuse=[]", "one of: on, off"),
        ("-fuse=[on|...]", "one of: on, off"),
        ("-fuse=[on|on]", "twice"),
        ("-fuse=on -fuse=off", "twice"),
    ],
)
def test_bad_expressions_are_wrong_usage(expression, message, bench):
    assert message in kiln(*bench.arguments, "--routes", expression, status=2).stderr


def rarer_blocks():
    text = """(float16[1,16,32,32] x, float16[9,1,64] steps, float16[1,90000] scores,
            float16[1,90000,16] tokens, float16[200000,64] many)
        => (float16[1,1,32,32] dots, float16[1,16,64,64] larger, float16[1,16,32,32] both, int8[1,32,32,8] left,
            int8[1,32,32,8] right, float16[9,1,1,2048] states, float16[1,9] best, int64[1,9] at,
            float16[1,9,24] chosen, float16[1,16,32,32] sampled, float16[200000,64] mixed) {
        dots = Conv(x, one_filter)  up = Resize(x, , scales)  larger = Conv<pads=[1,1,1,1]>(up, square)
        a = Conv<pads=[1,1,1,1]>(x, square)  b = Conv(x, point)  both = Add(a, b)
        pixels = Transpose<perm=[0,2,3,1]>(x)  c = MatMul(pixels, w)  d, e = Split<axis=3, num_outputs=2>(c)
        left = QuantizeLinear(d, step, zero)  right = QuantizeLinear(e, step, zero)
        states = RNN<hidden_size=2048>(steps, into, around)  best, at = TopK(scores, nine)
        rows = MatMul(tokens, turn)  column = Unsqueeze(at, two)  picks = Expand(column, wide)
        chosen = GatherElements<axis=1>(rows, picks)  level = Slice(tokens, one, end, one)
        lines = Transpose<perm=[0,2,1]>(level)  planes = Reshape(lines, image)  grid = MatMul(pixels, to_grid)
        sampled = GridSample(planes, grid)  h = MatMul(many, widen)  r = Relu(h)  mixed = MatMul(r, narrow) }"""
    shapes = {"one_filter": (1, 16, 1, 1), "square": (16, 16, 3, 3), "point": (16, 16, 1, 1), "w": (16, 16)}
    shapes |= {"into": (1, 2048, 64), "around": (1, 2048, 2048), "turn": (16, 24), "to_grid": (16, 2)}
    shapes |= {"widen": (64, 256), "narrow": (256, 64)}
    weights = {name: gaussian(*shape).astype(np.float16) for name, shape in shapes.items()}
    weights |= {"scales": floats(1, 1, 2, 2), "step": np.float16(0.1), "zero": np.int8(0), "nine": ints(9)}
    weights |= {"one": ints(1), "two": ints(2), "end": ints(901), "wide": ints(1, 9, 24), "image": ints(1, 16, 30, 30)}
    return make_model(text, weights, opset=19)


def stem_and_gelu():
    text = """(float[1,3,128,128] x) => (float16[1,1,32,32] y) {
        h = Cast<to=10>(x)  c = Conv<strides=[2,2], pads=[3,3,3,3]>(h, stem, bias)
        m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
        f = Conv<group=64, pads=[1,1,1,1]>(m, depthwise)  d = Conv(f, point)  g = Gelu(d)  y = Conv(g, one_filter) }"""
    shapes = {"stem": (64, 3, 7, 7), "bias": (64,), "point": (64, 64, 1, 1), "one_filter": (1, 64, 1, 1)}
    shapes |= {"depthwise": (64, 1, 3, 3)}
    return make_model(text, {name: gaussian(*shape).astype(np.float16) for name, shape in shapes.items()}, opset=20)


def test_every_knob_changes_some_plan(tmp_path):
    model = make_model(
        """(float[8,3,64,64] x) => (float[8,256,64] y) {
            a = Conv<pads=[1,1,1,1]>(x, stem)  r = Relu(a)  m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
            b = Conv<pads=[1,1,1,1]>(m, full)  e = Relu(b)  c = Conv<strides=[2,2]>(e, patch)  n = Mul(c, one)
            d = Conv<group=64, pads=[1,1,1,1]>(n, depthwise)  f = Reshape(d, flat)  h = Transpose<perm=[0,2,1]>(f)
            q = MatMul(h, wq)  k = MatMul(h, wk)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  p = Softmax(s)
            o = MatMul(p, h)  l = MatMul(o, wq)  u = Add(l, bias)  g = Mul(u, bias)  z = Sigmoid(g)
            y = MatMul(z, wk) }""",
        {
            name: gaussian(*shape, scale=0.05, seed=len(name))
            for name, shape in {
                "stem": (64, 3, 3, 3),
                "full": (64, 64, 3, 3),
                "patch": (64, 64, 2, 2),
                "depthwise": (64, 1, 3, 3),
                "wq": (64, 64),
                "wk": (64, 64),
                "bias": (64,),
            }.items()
        }
        | {"one": floats(1), "flat": ints(8, 64, 256), "wk": gaussian(64, 64, scale=0.05)},
    )
    models = [save_model(model, tmp_path / "fp32.onnx")]
    for precision in ("fp16", "int8", "fp8"):
        models.append(tmp_path / precision)
        kiln("build", models[0], "--precision", precision, "--max-error", "none", "--device", "cpu", "-o", models[-1])

    text = "(float[1,99,99,8] x) => (float[1,1,1,8] y) { y = ReduceMean<axes=[1,2]>(x) }"
    models.append(save_model(make_model(text), tmp_path / "long.onnx"))
    text = "(float[4,9,64] x) => (float[4,64] y) { h = MatMul(x, w)  y = Gather<axis=1>(h, first) }"
    models.append(save_model(make_model(text, {"w": gaussian(64, 64), "first": np.int64(0)}), tmp_path / "token.onnx"))
    text = "(float[65536,64] x) => (float[65536,64] y) { h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, w) }"
    models.append(save_model(make_model(text, {"w": gaussian(64, 64)}), tmp_path / "large.onnx"))
    text = "(float[1,128] x) => (float[1,128] y) { w = DequantizeLinear(codes, step)  y = MatMul(x, w) }"
    stored = {"codes": gaussian(128, 128, scale=20).astype(np.int8), "step": np.float32(0.01)}
    models.append(save_model(make_model(text, stored), tmp_path / "packed.onnx"))
    text = """(float[64,64] x) => (float[64,64] y) {
        q = QuantizeLinear(x, step)  a = DequantizeLinear(q, step)  y = Add(a, x) }"""
    models.append(save_model(make_model(text, {"step": np.float32(0.1)}), tmp_path / "unsigned.onnx"))
    text = "(float[64,64] x) => (float16[64,64] y) { h = MatMul(x, w)  c = Cast<to=10>(h)  y = MatMul(c, c) }"
    models.append(save_model(make_model(text, {"w": gaussian(64, 64)}), tmp_path / "mixed.onnx"))
    step, _ = layer(1, has_head_norm=True, cache="float")
    models.append(save_model(step, tmp_path / "step.onnx"))
    models.append(save_model(random_blocks.make(range(40), np.float16)[0], tmp_path / "blocks.onnx"))
    models.append(save_model(stem_and_gelu(), tmp_path / "stem.onnx"))
    models.append(save_model(rarer_blocks(), tmp_path / "rarer.onnx"))

    def plans(route):
        hopper = ["--target", "sm_90a", "--route", f"-tensor-cores=on {route}"]  # some knobs are Hopper's alone
        on_the_cpu = kiln_json("inspect", models[-1], "--device", "cpu", "--route", route)["plan_id"]
        return [on_the_cpu, *(kiln_json("inspect", path, *hopper)["plan_id"] for path in models)]

    usual, knobs = plans("-fuse=on"), kiln_json("knobs")["tuner_options"]
    assert len(knobs) >= 10
    others = [f"{knob['option']}={knob['allowed_values'].strip(']').split('|')[1]}" for knob in knobs]
    idle = [route for route in others if plans(route) == usual]
    assert not idle, " ".join(idle)


# ---- Trials ----


def test_trials_that_crash_hang_or_go_wrong_are_recorded_and_never_win(bench):
    bench.script({"-attention=decomposed": "crash", "-fuse=off": "hang", "-merge-products=off": "wrong"})
    report = bench.tune("--routes", ROUTES, "--max-error", "l2=1e-6", "--trial-timeout", 8)
    header, usual, wrong, hung, crashed = bench.lines()
    assert (header["accuracy_algorithm"], header["accuracy_parameter"]["epsilon"]) == ("L2", 1e-6)
    assert (header["tuning_expr"], header["searching_algorithm"]) == (ROUTES, "fast")
    assert list(usual) == ["iter", "build_route", "crash", "error_message", "accuracy_loss", "gpu_time"]
    assert [(row["crash"], row["gpu_time"]) for row in (usual, wrong, hung, crashed)] == [
        (False, 10),
        (False, None),
        (True, None),
        (True, None),
    ]
    assert wrong["accuracy_loss"]["y"] > 0.1 > usual["accuracy_loss"]["y"]
    assert "had not ended" in hung["error_message"]
    assert "signal 11" in crashed["error_message"]
    assert report["route"] == header["default_build_route"] == usual["build_route"]


def test_nothing_is_written_if_no_trial_passes(bench):
    saved = bench.folder / "saved"
    saved.mkdir()
    np.savez(saved / "0000.npz", y=referee(bench.model, {"x": gaussian(1, 24, 32)})["y"] + 0.05)
    report = bench.tune("--routes", ROUTES, "--reference", saved, "--max-error", "l0=0.5", "--atol", 0.01, status=3)
    assert report["route"] is None
    assert not bench.engine.exists()
    bench.tune("--routes", ROUTES, "--reference", saved, "--max-error", "l0=0.5", "--atol", 0.1)


def test_routes_with_one_plan_are_timed_once(bench):
    report = bench.tune("--routes", "-fold-taps=[on|off] -fuse=[on|off]", "--search", "full")
    assert (len(report["trials"]), bench.builds()) == (4, 2)


def test_a_lucky_trial_does_not_beat_the_default_in_the_final(bench):
    bench.script({"-fuse=off": -5})
    slow = " ".join(f"h{i + 1} = Relu(h{i})" for i in range(60))
    save_model(
        make_model(f"(float[1,24,32] x) => (float[1,24,32] y) {{ h0 = Abs(x) {slow} y = Neg(h60) }}"), bench.model
    )
    report = bench.tune("--routes", "-fuse=[on|off]")
    assert all("final_time" in trial for trial in report["trials"])
    fastest = min(report["trials"], key=lambda trial: trial["final_time"] * (0.98 if trial["iter"] == 0 else 1))
    assert report["route"] == fastest["build_route"]


def test_the_winner_can_be_pinned_and_engines_kept(bench):
    bench.environment = {}
    report = bench.tune("--routes", "-attention=decomposed -fuse=[on|off]", "--precision", "fp16", "--keep-engines")
    options = ["--data", bench.data, "--precision", "fp16", "--route", report["route"]]
    kiln("build", bench.model, *options, "-o", bench.folder / "pinned.kiln")
    assert (bench.folder / "pinned.kiln").read_bytes() == bench.engine.read_bytes()
    assert "-fuse=off" in kiln_json("inspect", f"{bench.engine}.iter1")["route"]


def test_a_time_limit_keeps_the_best_so_far(bench):
    report = bench.tune("--routes", ROUTES, "--time-limit", 1e-6)
    assert (tried(report), report["is_complete"]) == ("f++", False)
    assert bench.engine.exists()


# ---- Continuing ----

MIXED, HELPFUL = ["--routes", ROUTES, "--search", "mixed"], {"-attention=decomposed": -2, "-merge-products=off": -1}


def test_a_sweep_continues_from_a_cache_cut_anywhere(bench):
    bench.script(HELPFUL)
    bench.tune(*MIXED)
    whole, rows = bench.cache.read_bytes(), bench.lines()
    ends = [at for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut, finished in (0, 0), (ends[0] - 9, 0), (ends[1] + 20, 1), (ends[2], 2), (ends[4] + 1, 4), (len(whole), 5):
        bench.cache.write_bytes(whole[:cut])
        bench.script(HELPFUL)
        assert tried(bench.tune(*MIXED, "--continue")) == "f++ f+- f-+ d++ d+-"
        assert (bench.builds(), bench.lines()[1:]) == (5 - finished, rows[1:])


def test_a_killed_sweep_continues_from_its_header_alone(bench):
    bench.script({"-fuse=off": "hang"})
    command = [KILN, *map(str, bench.arguments), *MIXED]
    environment = os.environ | bench.environment | {"TMPDIR": str(bench.folder)}
    with subprocess.Popen(command, env=environment, start_new_session=True) as sweep:
        while bench.builds() < 3 and sweep.poll() is None:
            time.sleep(0.05)
        os.killpg(sweep.pid, signal.SIGKILL)
    bench.script({})
    kiln("tune", "--continue", "--cache", bench.cache, env=bench.environment)
    assert (bench.builds(), len(bench.lines())) == (2, 5)
    assert bench.engine.exists()


def test_a_cache_for_something_else_is_refused_or_moved_aside(bench):
    bench.tune("--routes", "-fuse=on")
    old = bench.cache.read_text()
    assert "another expression" in kiln(*bench.arguments, "--routes", "-fuse=off", "--continue", status=1).stderr
    bench.cache.write_text(old.replace('"device": "', '"device": "other '))
    assert "another device" in kiln(*bench.arguments, "--continue", status=1).stderr
    bench.cache.write_text(old)
    save_model(attention(seed=5), bench.model)
    assert "another model" in kiln(*bench.arguments, "--continue", status=1).stderr
    bench.tune("--routes", "-fuse=on")
    assert (bench.folder / "sweep.jsonl.bak").read_text() == old


# ---- Tactics, which only a GPU has ----


def test_another_program_on_the_gpu_does_not_sway_the_timing_of_repeated_layers(tmp_path):
    layers = " ".join(f"a{i} = MatMul(x{i}, w)  x{i + 1} = Tanh(a{i})" for i in range(24))
    text = f"(float16[2048,256] x0) => (float16[2048,256] x24) {{ {layers} }}"
    model = save_model(make_model(text, {"w": gaussian(256, 256).astype(np.float16)}), tmp_path / "model.onnx")
    options = ["--device", "cuda", "--max-error", "none", "--timing-cache", tmp_path / "cache", "--log-level", "debug"]
    shared = NO_COMPILER | FAKE_COMPILER | {"FAKE_CUDA_SHARED": "30"}
    log = kiln("build", model, *options, "-o", tmp_path / "engine", env=shared).stderr
    times = re.findall(r"([\d.]+) \(estimate", log)
    assert len(times) > 1
    assert set(times) == {"100.0"}


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_tactics_are_timed_once_and_shared(tmp_path):
    def build(name, seed):
        text = "(float[2048,256] x) => (float[2048,256] y) { a = MatMul(x, w)  r = Relu(a)  y = MatMul(r, w) }"
        model = save_model(
            make_model(text, {"w": gaussian(256, 256, scale=0.06, seed=seed)}), tmp_path / f"{name}.onnx"
        )
        options = ["--precision", "fp16", "--timing-cache", tmp_path / "timings", "-o", tmp_path / name]
        return subprocess.Popen([KILN, "build", model, *options], stderr=subprocess.PIPE, text=True)

    together = [build("a", 0), build("b", 0)]
    assert any(["Timing the tactics" in process.communicate()[1] for process in together])  # noqa: C419
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert "Timing the tactics" not in build("c", 1).communicate()[1]
    assert (tmp_path / "c").exists()
    (tmp_path / "timings").write_text('{"kiln_timing_cache": 99}\n')
    assert "format 99" in build("d", 0).communicate()[1]
