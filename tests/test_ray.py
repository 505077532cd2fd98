"""A cluster of two workers, on this machine's loopback address."""

import io
import json
import os
import signal
import socket
import types
import urllib.error
import urllib.request

import numpy as np
import pytest

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
os.environ["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "20"  # on busy cores, Serve would kill its proxy as it starts

import ray
from ray import serve

import kiln
import kiln.ray
from kit import DEVICE, ROOT, code_blocks, commands, gaussian, make_model, save_model
from kit import kiln as command

pytestmark = pytest.mark.filterwarnings("ignore")
TEXT = """(float[N,64] x) => (float[N,8] y, int64[N] together) {
    p = MatMul(x, w)  y = Tanh(p)  n = Shape<end=1>(x)  together = Expand(n, n) }"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    source = save_model(make_model(TEXT, {"w": gaussian(64, 8, scale=0.1)}), folder / "model.onnx")
    ray.init(
        "local",
        num_cpus=3,
        num_gpus=int(DEVICE != "cpu"),
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=10**8,
        runtime_env={
            "env_vars": {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])}
        },
    )
    yield kiln.build(source, folder / "model.kiln", device="cpu")
    serve.shutdown()
    ray.shutdown()


def test_a_dataset_gives_the_same_outputs_though_a_worker_is_killed(model, tmp_path, monkeypatch):
    class Mortal(kiln.ray.Predictor):
        def __call__(self, batch):
            if 200 in batch["row"] and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch) | {"worker": np.full(len(batch["row"]), os.getpid())}

    monkeypatch.setattr(kiln.ray, "Predictor", Mortal)
    x = gaussian(512, 64)
    dataset = ray.data.from_items([{"x": each, "row": row} for row, each in enumerate(x)], override_num_blocks=16)
    rows = kiln.ray.predict(dataset, model, batch_size=32, workers=2, device="cpu").take_all()
    rows.sort(key=lambda row: row["row"])
    engine = kiln.load(model, device="cpu", threads=1)
    assert (tmp_path / "killed").exists()
    assert len({row["worker"] for row in rows}) >= 2
    np.testing.assert_array_equal([row["y"] for row in rows], np.concatenate([engine(b)["y"] for b in np.split(x, 16)]))


@pytest.fixture(scope="module")
def port(model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        number = free.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": number})
    return number


def test_a_deployment_batches_requests_and_refuses_only_the_bad(model, port):
    handle = serve.run(kiln.ray.deployment(model, replicas=2, max_batch_size=4, batch_wait_timeout_s=0.5, device="cpu"))
    engine, inputs = kiln.load(model, device="cpu"), [gaussian(1 + seed % 2, 64, seed=seed) for seed in range(12)]
    bad = handle.predict.remote({"x": gaussian(1, 63)})
    results = [answer.result() for answer in [handle.predict.remote({"x": x}) for x in inputs]]
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_allclose(result["y"], engine(x)["y"], atol=1e-6)
    assert max(result["together"][0] for result in results) > 2
    with pytest.raises(Exception, match='"x"'):
        bad.result()

    def post(body, **headers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(urllib.request.Request(f"http://127.0.0.1:{port}/", body, headers)).read()

    def saved(save, *arrays, **named):
        save(file := io.BytesIO(), *arrays, **named)
        return file.getvalue()

    text, npz = json.dumps({"x": inputs[0].tolist()}).encode(), saved(np.savez, x=inputs[0])
    answers = [post(npz), post(saved(np.save, inputs[0])), post(text, accept="application/octet-stream")]
    answers = [np.load(io.BytesIO(each)) for each in [*answers, handle.predict.remote(npz).result()]]
    assert answers[0]["y"].dtype == np.float32
    for answer in [*answers, json.loads(post(text)), json.loads(post(npz, accept="application/json"))]:
        np.testing.assert_allclose(answer["y"], results[0]["y"], atol=1e-6)
    for body in (b'{"z": [1]}', npz[:-40], saved(np.savez, z=inputs[0]), saved(np.save, np.array([{}])), b"\xff"):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post(body)
    serve.delete("default")


@pytest.mark.parametrize(
    ("gpus", "workers", "options", "share"),
    [(0, 2, {}, 0), (4, 2, {}, 1), (1, 2, {}, 0.5), (2, 3, {}, 0.5), (1, 6, {}, 0.1666), (2, 2, {"device": "cpu"}, 0)],
)
def test_workers_share_the_clusters_gpus_unless_told_otherwise(gpus, workers, options, share, model, monkeypatch):
    for name in ("cluster_resources", "available_resources"):
        monkeypatch.setattr(ray, name, lambda: {"GPU": float(gpus)})
    dataset = types.SimpleNamespace(map_batches=lambda _, **settings: settings)
    monkeypatch.setattr(serve, "deployment", lambda _, **settings: types.SimpleNamespace(bind=lambda *_: settings))
    assert kiln.ray.predict(dataset, model, batch_size=1, workers=workers, **options)["num_gpus"] == share
    assert kiln.ray.deployment(model, replicas=workers, **options)["ray_actor_options"]["num_gpus"] == share
    assert kiln.ray.predict(dataset, model, batch_size=1, workers=workers, gpus_each=0)["num_gpus"] == 0


@pytest.mark.skipif(DEVICE == "cpu", reason="it needs a GPU")
def test_workers_and_replicas_run_on_the_gpu_by_default(model, port, monkeypatch):
    class Telling(kiln.ray.Predictor):
        def __call__(self, batch):
            return super().__call__(batch) | {"on_gpu": np.full(len(batch["x"]), self.engine.gpu is not None)}

    class TellingServer(kiln.ray.Server):
        def is_on_gpu(self):
            return self.predictor.engine.gpu is not None

    monkeypatch.setattr(kiln.ray, "Predictor", Telling)
    monkeypatch.setattr(kiln.ray, "Server", TellingServer)
    x = gaussian(64, 64)
    expected = kiln.load(model, device="cpu")(x)["y"]
    dataset = ray.data.from_items([{"x": each, "row": row} for row, each in enumerate(x)], override_num_blocks=4)
    rows = sorted(kiln.ray.predict(dataset, model, batch_size=16, workers=2).take_all(), key=lambda row: row["row"])
    assert all(row["on_gpu"] for row in rows)
    np.testing.assert_allclose([row["y"] for row in rows], expected, atol=1e-4)
    handle = serve.run(kiln.ray.deployment(model, replicas=2))
    assert handle.is_on_gpu.remote().result()
    np.testing.assert_allclose(handle.predict.remote({"x": x}).result()["y"], expected, atol=1e-4)
    serve.delete("default")


def test_an_engine_with_state_is_refused(tmp_path):
    source = make_model(
        "(float[1,4] x, float[1,4] held) => (float[1,4] y, float[1,4] sum) { sum = Add(x, held)  y = Neg(sum) }"
    )
    engine = kiln.build(save_model(source, tmp_path / "m.onnx"), tmp_path / "e.kiln", state="held=sum", device="cpu")
    with pytest.raises(kiln.UsageError, match="has state"):
        kiln.ray.Predictor(engine, device="cpu")


def test_the_manuals_program(model, port, monkeypatch):
    monkeypatch.chdir(model.parent)
    names = {"x": gaussian(3, 64), "dataset": ray.data.from_items([{"x": row} for row in gaussian(3, 64)])}
    exec(code_blocks("docs/ray.md", "python")[0], names)
    assert len(names["outputs"]) == len(names["answer"]["y"]) == 3


def test_the_tutorial(port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    program, names = "".join(code_blocks("docs/tutorial.md", "python")), {}
    for shown, tested in [("port = 8000", f"port = {port}"), ("torch.cuda.is_available()", str(DEVICE != "cpu"))]:
        assert shown in program
        program = program.replace(shown, tested)
    exec(program, names)

    report, labels = names["report"], names["labels"]
    assert report["check"]["passed"]
    assert (report["check"]["calibration_samples"], report["check"]["held_out_samples"]) == (96, 32)
    assert report["product_types"] == {"fp16": 2, "int8": 1}
    assert (names["predictions"] == labels).float().mean() > 0.95
    assert "check was missed" in names["failure"]
    np.testing.assert_allclose(names["scores"], names["outputs"]["output"][:4], atol=0.05)
    inspect, bench = commands("docs/tutorial.md")
    assert "Check passed" in command(*inspect).stdout
    assert "Latency" in command(*bench, "--duration=0", "--warm-up=0").stdout
