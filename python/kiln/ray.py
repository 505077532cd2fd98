"""An engine in Ray Data and in Ray Serve. Each worker takes the GPU that Ray gives it, or else the CPU."""

import asyncio
import io
import itertools
import json
import logging
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kiln._data import pick, write_archive
from kiln._frameworks import NumPy
from kiln.configs import File
from kiln.errors import KilnError, UsageError
from kiln.runtime import Engine

logger = logging.getLogger("kiln")
Batch = dict[str, Any]
BYTES = "application/octet-stream"
NPY_MAGIC, NPZ_MAGIC = b"\x93NUMPY", b"PK\x03\x04"
MOST_UNPACKED_BYTES = 1 << 30  # of a compressed request
RAYS_STEPS = 10_000  # the parts into which Ray can divide a resource


class Predictor:
    """For Dataset.map_batches. Columns named after inputs become the outputs, and the others pass through.

    `model` is a path that every worker can read, the file's bytes, or a Ray reference to them.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        context = ray.get_runtime_context() if ray.is_initialized() else None
        if context and context.get_actor_id():
            options = {"threads": max(1, int(context.get_assigned_resources().get("CPU", 1)))} | options
        self.engine = Engine(ray.get(model) if isinstance(model, ray.ObjectRef) else model, **options)
        if self.engine.states:
            raise UsageError("the engine has state, which would pass from one batch or client to another")
        self.names = [port.name for port in self.engine.inputs]

    def __call__(self, batch: Mapping[str, Any]) -> Batch:
        others = {name: column for name, column in batch.items() if name not in self.names}
        return others | self.engine.run(pick(batch, self.names))


def share_of_gpus(workers: int, gpus_each: float | None, options: Mapping[str, Any]) -> float:
    """By default each worker has a GPU, or an equal part of one if the cluster has too few."""
    if gpus_each is not None:
        return gpus_each
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if not gpus or options.get("device") == "cpu":
        return 0
    share = RAYS_STEPS // max(1, math.ceil(workers / gpus)) / RAYS_STEPS
    if ray.available_resources().get("GPU", 0) < share * workers - 1 / RAYS_STEPS:
        logger.warning("Other work holds the cluster's GPUs, so workers may wait; gpus_each sets how much each takes")
    return share


def predict(
    dataset: Any, model: File, *, batch_size: int, workers: int, gpus_each: float | None = None, **options: Any
) -> Any:
    """Runs a dataset through the model, which is sent to the workers."""
    sent = ray.put(Path(model).read_bytes())  # this also starts Ray, if nothing has
    return dataset.map_batches(
        Predictor,
        fn_constructor_args=(sent,),
        fn_constructor_kwargs=options,
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=1,
        num_gpus=share_of_gpus(workers, gpus_each, options),
    )


def arrays_in(body: bytes, names: list[str]) -> Any:
    """From an .npz file, or for a model of one input an .npy file."""
    try:
        if body.startswith(NPY_MAGIC):
            return np.load(io.BytesIO(body))
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(body)).infolist()) > max(
            MOST_UNPACKED_BYTES, len(body)
        ):
            raise ValueError("it unpacks to more than 1 GiB; send it without compression")
        with np.load(io.BytesIO(body)) as archive:
            return dict(zip(names, pick(archive, names), strict=True))
    except Exception as fault:  # zipfile, zlib and NumPy each raise their own
        raise UsageError(f"the request is no .npy or .npz file of the inputs: {fault}") from None


def as_bytes(outputs: Batch) -> bytes:
    write_archive(file := io.BytesIO(), list(outputs), list(outputs.values()))
    return file.getvalue()


class Server:
    """A request maps each input to an array of one or more samples. Those that arrive together run as one batch."""

    def __init__(
        self, model: Any, max_batch_size: int, batch_wait_timeout_s: float, options: Mapping[str, Any]
    ) -> None:
        self.predictor = Predictor(model, **options)
        self.gather.set_max_batch_size(max_batch_size)
        self.gather.set_batch_wait_timeout_s(batch_wait_timeout_s)

    def run_alike(self, requests: list[list[Any]]) -> list[Batch | KilnError]:
        """If they fail together they run alone, so that one bad request fails no other."""
        ends = np.cumsum([len(request[0]) for request in requests])
        try:
            outputs = self.predictor.engine.run([np.concatenate(column) for column in zip(*requests, strict=True)])
            if len(requests) == 1:
                return [outputs]
            if all(output.shape[:1] == (ends[-1],) for output in outputs.values()):
                pieces = zip(*[np.split(output, ends[:-1]) for output in outputs.values()], strict=True)
                return [dict(zip(outputs, each, strict=True)) for each in pieces]
        except KilnError as fault:
            if len(requests) == 1:
                return [fault]
        return [result for request in requests for result in self.run_alike([request])]

    def run_all(self, requests: list[list[Any]]) -> list[Batch | KilnError]:
        def kind(index: int) -> list[Any]:
            return [array.shape[1:] for array in requests[index]]

        results: dict[int, Batch | KilnError] = {}
        for _, group in itertools.groupby(sorted(range(len(requests)), key=kind), kind):
            indices = list(group)
            results.update(zip(indices, self.run_alike([requests[index] for index in indices]), strict=True))
        return [results[index] for index in range(len(requests))]

    @serve.batch  # type: ignore[untyped-decorator]
    async def gather(self, requests: list[list[Any]]) -> list[Batch | KilnError]:
        return await asyncio.to_thread(self.run_all, requests)

    async def predict(self, inputs: Mapping[str, Any] | bytes) -> Batch | bytes:
        """Bytes are answered with bytes."""
        if isinstance(inputs, bytes):
            return as_bytes(await self.answer(arrays_in(inputs, self.predictor.names)))
        return await self.answer(inputs)

    async def answer(self, inputs: Any) -> Batch:
        given = zip(pick(inputs, self.predictor.names), self.predictor.engine.inputs, strict=True)
        arrays = [NumPy().convert(np.asarray(value), port.dtype) for value, port in given]
        if len({array.shape[:1] for array in arrays}) != 1 or not arrays[0].ndim:
            raise UsageError("the first axis of every input must count the request's samples")
        result: Batch | KilnError = await self.gather(arrays)
        if isinstance(result, KilnError):
            raise result
        return result

    async def __call__(self, request: Request) -> Response:
        """The answer has the request's form, unless the Accept header asks for the other."""
        body, accepted = await request.body(), request.headers.get("accept", "")
        is_bytes = body.startswith((NPY_MAGIC, NPZ_MAGIC))
        try:
            outputs = await self.answer(arrays_in(body, self.predictor.names) if is_bytes else json.loads(body))
        except (KilnError, ValueError, TypeError) as fault:
            return JSONResponse({"error": str(fault)}, 400)
        if BYTES in accepted or (is_bytes and accepted != "application/json"):
            return Response(as_bytes(outputs), media_type=BYTES)
        if not all(np.isfinite(output).all() for output in outputs.values()):
            return JSONResponse({"error": f"an output is not finite, which JSON cannot say; accept {BYTES}"}, 406)
        return JSONResponse({name: output.tolist() for name, output in outputs.items()})


def deployment(
    model: File,
    *,
    replicas: int = 1,
    gpus_each: float | None = None,
    max_batch_size: int = 32,
    batch_wait_timeout_s: float = 0.005,
    **options: Any,
) -> Any:
    """An application for serve.run. It answers JSON and NumPy's files over HTTP, and `predict` on its handle."""
    sent = ray.put(Path(model).read_bytes())
    configured = serve.deployment(
        Server,
        name="kiln",
        num_replicas=replicas,
        max_ongoing_requests=2 * max_batch_size,
        ray_actor_options={"num_gpus": share_of_gpus(replicas, gpus_each, options)},
    )
    return configured.bind(sent, max_batch_size, batch_wait_timeout_s, options)
