"""A cluster of two workers, on this machine's loopback address."""

import json
import os
import signal
import socket
import urllib.error
import urllib.request

import numpy as np
import pytest

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

import ray
from ray import serve

import kiln
import kiln.ray
from kit import ROOT, code_blocks, gaussian, make_model, save_model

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
        num_gpus=0,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=10**8,
        runtime_env={"env_vars": {"PYTHONPATH": str(ROOT / "tests")}},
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
    handle = serve.run(kiln.ray.deployment(model, replicas=2, max_batch_size=4, batch_wait_timeout_s=1, device="cpu"))
    engine, inputs = kiln.load(model, device="cpu"), [gaussian(1 + seed % 2, 64, seed=seed) for seed in range(12)]
    bad = handle.predict.remote({"x": gaussian(1, 63)})
    results = [answer.result() for answer in [handle.predict.remote({"x": x}) for x in inputs]]
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_allclose(result["y"], engine(x)["y"], atol=1e-6)
    assert max(result["together"][0] for result in results) > 2
    with pytest.raises(Exception, match='"x"'):
        bad.result()

    def post(body):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return json.load(opener.open(f"http://127.0.0.1:{port}/", json.dumps(body).encode()))

    np.testing.assert_allclose(post({"x": inputs[0].tolist()})["y"], results[0]["y"], atol=1e-6)
    with pytest.raises(urllib.error.HTTPError, match="400"):
        post({"z": [1]})
    serve.delete("default")


def test_the_manuals_program(model, port, monkeypatch):
    monkeypatch.chdir(model.parent)
    names = {"x": gaussian(3, 64), "dataset": ray.data.from_items([{"x": row} for row in gaussian(3, 64)])}
    exec(code_blocks("docs/ray.md", "python")[0], names)
    assert len(names["outputs"]) == len(names["answer"]["y"]) == 3
