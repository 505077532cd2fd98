"""An engine in Ray Data and in Ray Serve. Each worker takes the GPU that Ray gives it, or else the CPU."""

import asyncio
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

from kiln._data import pick
from kiln._frameworks import NumPy
from kiln.configs import File
from kiln.errors import KilnError, UsageError
from kiln.runtime import Engine

Batch = dict[str, Any]


class Predictor:
    """For Dataset.map_batches. Columns named after inputs become the outputs, and the others pass through.

    `model` is a path that every worker can read, the file's bytes, or a Ray reference to them.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        context = ray.get_runtime_context() if ray.is_initialized() else None
        if context and context.get_actor_id():
            options = {"threads": max(1, int(context.get_assigned_resources().get("CPU", 1)))} | options
        self.engine = Engine(ray.get(model) if isinstance(model, ray.ObjectRef) else model, **options)
        self.names = [port.name for port in self.engine.inputs]

    def __call__(self, batch: Mapping[str, Any]) -> Batch:
        others = {name: column for name, column in batch.items() if name not in self.names}
        return others | self.engine.run(pick(batch, self.names))


def predict(dataset: Any, model: File, *, batch_size: int, workers: int, gpus_each: float = 0, **options: Any) -> Any:
    """Runs a dataset through the model, which is sent to the workers."""
    return dataset.map_batches(
        Predictor,
        fn_constructor_args=(ray.put(Path(model).read_bytes()),),
        fn_constructor_kwargs=options,
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=1,
        num_gpus=gpus_each,
    )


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

    async def predict(self, inputs: Mapping[str, Any]) -> Batch:
        given = zip(pick(inputs, self.predictor.names), self.predictor.engine.inputs, strict=True)
        arrays = [NumPy().convert(np.asarray(value), port.dtype) for value, port in given]
        if len({array.shape[:1] for array in arrays}) != 1 or not arrays[0].ndim:
            raise UsageError("the first axis of every input must count the request's samples")
        result: Batch | KilnError = await self.gather(arrays)
        if isinstance(result, KilnError):
            raise result
        return result

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            outputs = await self.predict(await request.json())
        except (KilnError, ValueError, TypeError) as fault:
            return JSONResponse({"error": str(fault)}, 400)
        return JSONResponse({name: output.tolist() for name, output in outputs.items()})


def deployment(
    model: File,
    *,
    replicas: int = 1,
    gpus_each: float = 0,
    max_batch_size: int = 32,
    batch_wait_timeout_s: float = 0.005,
    **options: Any,
) -> Any:
    """An application for serve.run. It answers JSON over HTTP, and `predict` on its handle."""
    configured = serve.deployment(
        Server,
        name="kiln",
        num_replicas=replicas,
        max_ongoing_requests=2 * max_batch_size,
        ray_actor_options={"num_gpus": gpus_each},
    )
    return configured.bind(ray.put(Path(model).read_bytes()), max_batch_size, batch_wait_timeout_s, options)
