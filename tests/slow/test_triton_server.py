"""The back end under the real Triton server, which is downloaded. Its instances are on the GPU if there is one."""

import base64
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import shared_memory

import numpy as np
import pytest

from benchmarks import triton_server
from benchmarks.triton_server import as_inputs
from kit import DEVICE, assert_close, gaussian, ints, kiln, make_model, referee, save_model

grpc = triton_server.client_module()
on_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")

LAYER = make_model(
    """(float[N,64] x, int64[N] id) => (float[N,32] y, float[N] total) {
        p = MatMul(x, w)  row = Gather(table, id)  y = Add(p, row)  total = ReduceSum<keepdims=0>(y, last) }""",
    {"w": gaussian(64, 32), "table": gaussian(10, 32), "last": ints(1)},
)
RANGE = ["--min-shapes=x:1x64,id:1", "--max-shapes=x:16x64,id:16"]
PATIENT = "max_batch_size: 16 dynamic_batching { max_queue_delay_microseconds: 2000000 preferred_batch_size: 4 }"
ONE_INSTANCE = "instance_group { count: 1 }"


def request(seed, rows=1):
    return {"x": gaussian(rows, 64, seed=seed), "id": np.full((rows, 1), seed % 10, np.int64)}


def expected(inputs):
    outputs = referee(LAYER, {"x": inputs["x"], "id": inputs["id"][:, 0]})
    return outputs | {"total": outputs["total"][:, None]}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def client(repository):
    with (
        triton_server.serve(repository, "--model-control-mode=explicit") as address,
        grpc.InferenceServerClient(address) as client,
    ):
        yield client


@pytest.fixture
def deploy(repository, client, tmp_path):
    def deploy(name, model, config, *options):
        """Returns the configuration that the server ends up with."""
        (repository / name / "1").mkdir(parents=True)
        source = save_model(model, tmp_path / "model.onnx")
        kiln("build", source, "--effort=0", "-o", repository / name / "1" / "model.kiln", *options)
        if config is not None:
            (repository / name / "config.pbtxt").write_text(f'backend: "kiln" {config}')
        client.load_model(name)
        return client.get_model_config(name).config

    return deploy


def infer(client, name, inputs, wanted=None):
    outputs = wanted and [grpc.InferRequestedOutput(output) for output in wanted]
    result = client.infer(name, as_inputs(inputs), outputs=outputs, client_timeout=60)
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def together(*calls):
    """Each call's result, or its exception."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.exception() or future.result() for future in [pool.submit(call) for call in calls]]


def batch_sizes(client, name):
    return {batch.batch_size for batch in client.get_inference_statistics(name).model_stats[0].batch_stats}


# ---- The configuration ----


def test_an_engine_needs_no_configuration(deploy, client):
    config = deploy("bare.kiln", LAYER, None, *RANGE)
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (16, True)
    assert [(port.name, list(port.dims)) for port in config.input] == [("x", [64]), ("id", [1])]
    assert_close(infer(client, "bare.kiln", request(1, 3)), expected(request(1, 3)))
    assert list(infer(client, "bare.kiln", request(1), ["total"])) == ["total"]
    client.unload_model("bare.kiln")


@pytest.mark.parametrize("node", ["Softmax<axis=0>(x)", "CumSum(x, first)", "CumSum<reverse=1>(x, first)"])
def test_a_first_axis_that_is_no_batch_is_not_batched(node, deploy, client):
    model = make_model(f"(float[T,8] x) => (float[T,8] y) {{ y = {node} }}", {"first": np.int64(0)})
    name, inputs = f"time{len(node)}", {"x": gaussian(5, 8)}
    config = deploy(name, model, "", "--min-shapes=x:1x8", "--max-shapes=x:16x8")
    assert (config.max_batch_size, config.HasField("dynamic_batching"), config.input[0].dims) == (0, False, [-1, 8])
    assert_close(infer(client, name, inputs), referee(model, inputs))


def test_scalars_and_outputs_whose_size_follows_the_data(deploy, client):
    text = """(float[6] x, float level) => (int64[1,K] places, float top) {
        above = Greater(x, level)  places = NonZero(above)  top = ReduceMax<keepdims=0>(x) }"""
    deploy("scalars", make_model(text), "")
    for level, places in ((3.5, [4, 5]), (9, [])):
        got = infer(client, "scalars", {"x": np.arange(6, dtype=np.float32), "level": np.float32([level])})
        assert (got["places"].tolist(), got["top"].tolist()) == ([places], [5])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('input { name: "x" data_type: TYPE_FP16 }', "TYPE_FP32 in the engine, and TYPE_FP16"),
        ('max_batch_size: 4 input { name: "x" dims: 63 }', "is 64 in the engine, and 63"),
        ('output { name: "z" data_type: TYPE_FP32 dims: 1 }', 'no output "z"'),
        ('parameters { key: "precision" value { string_value: "fp8" } }', "precision is not taken"),
        ('default_model_filename: "other.kiln"', "other.kiln"),
    ],
)
def test_a_configuration_that_does_not_suit_the_engine_is_refused(config, message, deploy):
    with pytest.raises(grpc.InferenceServerException, match=message):
        deploy(f"wrong{len(config)}", LAYER, config, *RANGE)


def test_an_engine_with_state_is_refused(deploy):
    model = make_model(
        "(float[4] x, float[4] sum) => (float[4] y, float[4] next) { next = Add(x, sum)  y = Neg(next) }"
    )
    with pytest.raises(grpc.InferenceServerException, match="has state"):
        deploy("stateful", model, "", "--state=sum=next")


# ---- Requests ----


def test_64_clients_each_get_their_own_answers(deploy, client):
    config = "instance_group { count: 3 } dynamic_batching { max_queue_delay_microseconds: 2000 }"
    deploy("busy", LAYER, config + ' parameters { key: "threads" value { string_value: "1" } }', *RANGE)
    requests = [request(seed, 1 + seed % 3) for seed in range(64)]
    results = together(*(lambda each=each: [infer(client, "busy", each) for _ in range(8)] for each in requests))
    for each, answers in zip(requests, results, strict=True):
        right = expected(each)
        for answer in answers:
            assert_close(answer, right)
    assert max(batch_sizes(client, "busy")) > 3


def test_a_request_with_an_index_out_of_range_fails_alone(deploy, client):
    deploy("picky", LAYER, f"{PATIENT} {ONE_INSTANCE}", *RANGE)
    requests = [request(0), request(1) | {"id": ints(10)[None]}, request(2), request(3)]
    results = together(*(lambda each=each: infer(client, "picky", each) for each in requests))
    assert "the index 10 is outside" in str(results[1])
    for number in (0, 2, 3):
        assert_close(results[number], expected(requests[number]))
    assert batch_sizes(client, "picky") == {1, 2}  # the halves of the four, and of the half that failed


def test_a_request_with_too_little_shared_memory_fails_alone(deploy, client):
    deploy("cramped", LAYER, f"{PATIENT} {ONE_INSTANCE}", *RANGE)
    region, output = shared_memory.SharedMemory(create=True, size=16), grpc.InferRequestedOutput("y")
    try:
        client.register_system_shared_memory("small", f"/{region.name}", 16)
        output.set_shared_memory("small", 16)
        *results, failure = together(
            *(lambda seed=seed: infer(client, "cramped", request(seed)) for seed in range(3)),
            lambda: client.infer("cramped", as_inputs(request(3)), outputs=[output]),
        )
    finally:
        region.unlink()
    assert "shared memory" in str(failure)
    assert batch_sizes(client, "cramped") == {4}
    for seed, result in enumerate(results):
        assert_close(result, expected(request(seed)))


def infer_on_gpu(client, name, seed):
    """With `x` and `y` in CUDA shared memory, and the other tensors in the messages."""
    import cupy

    inputs, region = request(seed), f"{name}{seed}"
    memory = cupy.ndarray(96, np.float32, cupy.cuda.MemoryPointer(cupy.cuda.Memory(2 << 20), 0))
    memory[:64] = cupy.asarray(inputs["x"][0])
    cupy.cuda.runtime.deviceSynchronize()
    handle = base64.b64encode(cupy.cuda.runtime.ipcGetMemHandle(memory.data.ptr))
    client.register_cuda_shared_memory(region, handle, 0, 384)
    x, y = grpc.InferInput("x", [1, 64], "FP32"), grpc.InferRequestedOutput("y")
    x.set_shared_memory(region, 256)
    y.set_shared_memory(region, 128, 256)
    outputs = [y, grpc.InferRequestedOutput("total")]
    result = client.infer(name, [x, *as_inputs({"id": inputs["id"]})], outputs=outputs, client_timeout=60)
    client.unregister_cuda_shared_memory(region)
    return {"y": memory[None, 64:].get(), "total": result.as_numpy("total")}


@on_gpu
@pytest.mark.parametrize("kind", ["KIND_GPU", "KIND_CPU"])
def test_buffers_on_the_gpu_alone_and_in_a_batch_with_the_hosts(kind, deploy, client):
    deploy(kind, LAYER, f"{PATIENT} instance_group {{ count: 1 kind: {kind} }}", *RANGE)
    assert_close(infer_on_gpu(client, kind, 9), expected(request(9)))
    results = together(
        *(lambda seed=seed: infer_on_gpu(client, kind, seed) for seed in (0, 1)),
        *(lambda seed=seed: infer(client, kind, request(seed)) for seed in (2, 3)),
    )
    for seed, result in enumerate(results):
        assert_close(result, expected(request(seed)))
    assert batch_sizes(client, kind) == {1, 4}
