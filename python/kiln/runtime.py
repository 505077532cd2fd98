"""Engines, and running them on tensors where they lie."""

import ctypes
import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kiln import _library
from kiln._dlpack import View
from kiln._frameworks import NumPy, framework_of
from kiln._library import Handle, call, library, text
from kiln._options import Options
from kiln.configs import File
from kiln.errors import UsageError

# ONNX's numbers and NumPy's names. In memory a 4-bit element takes a whole byte.
TYPES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"}
TYPES |= {10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16", 17: "float8_e4m3fn"}
TYPES |= {19: "float8_e5m2", 21: "uint8", 22: "int8"}

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Port:
    """An input or an output. An extent that is not fixed is -1, and a shape that is not known is None."""

    name: str
    dtype: str
    shape: Shape | None
    min_shape: Shape | None
    opt_shape: Shape | None
    max_shape: Shape | None


@dataclass(frozen=True)
class KernelTime:
    kind: str
    precision: str
    nodes: tuple[str, ...]
    milliseconds: float


Profiler = Callable[[KernelTime], object]


def read_ports(port_at: Callable[[object, int], Any], engine: Handle) -> list[Any]:
    pointers = itertools.takewhile(bool, (port_at(engine.pointer, index) for index in itertools.count()))
    return [pointer.contents for pointer in pointers]


def describe(port: Any) -> Port:
    every = (port.dims, port.min_dims, port.opt_dims, port.max_dims)
    shapes = [tuple(dims[: port.rank]) if dims and port.rank >= 0 else None for dims in every]
    return Port(text(port.name), TYPES[port.type], *shapes)


class Context:
    """What one call at a time needs. Engines make them."""

    def __init__(self, engine: "Engine") -> None:
        self._inputs, self._outputs, self._gpu = engine.inputs, engine.outputs, engine.gpu
        self._handle = Handle(library().kiln_context_destroy, engine._handle)
        call(library().kiln_context_create, engine._handle.pointer, ctypes.byref(self._handle.pointer))
        self._types = engine._input_types

    def _in_order(self, inputs: Any) -> list[Any]:
        names = [port.name for port in self._inputs]
        if isinstance(inputs, Mapping):
            if set(inputs) != set(names):
                raise UsageError(f"the inputs are {names}, but {list(inputs)} were given")
            return [inputs[name] for name in names]
        given = list(inputs) if isinstance(inputs, (list, tuple)) else [inputs]
        if len(given) != len(names):
            raise UsageError(f"the inputs are {names}, but {len(given)} were given")
        return given

    def _pack(self, shapes: Sequence[Shape], addresses: Sequence[int]) -> Any:
        tensors = (_library.Tensor * len(shapes))()
        for index, (shape, address) in enumerate(zip(shapes, addresses, strict=True)):
            dims = (ctypes.c_int64 * len(shape))(*shape)
            tensors[index] = _library.Tensor(self._types[index], len(shape), dims, address)
        return tensors

    def _views(self, framework: NumPy, tensors: list[Any], stream: int) -> list[View]:
        if framework.gpu not in (None, self._gpu):
            place = "the CPU" if self._gpu is None else f"cuda:{self._gpu}"
            raise UsageError(f"the tensors are on cuda:{framework.gpu}, and the engine is on {place}")
        views = [framework.view(each, port.dtype, stream) for each, port in zip(tensors, self._inputs, strict=True)]
        for view, port in zip(views, self._inputs, strict=True):
            if view.dtype != port.dtype:
                raise UsageError(f'input "{port.name}" is {port.dtype}, but {view.dtype} was given')
        return views

    def run(
        self,
        inputs: Any,
        *,
        out: Mapping[str, Any] | None = None,
        stream: int | None = None,
        graph: bool = True,
        profiler: Profiler | None = None,
    ) -> dict[str, Any]:
        """Takes a tensor, a sequence of them or a mapping by name, and gives tensors of the same kind by name.

        Tensors on the GPU are used where they lie, and the call only queues the work. `stream` is a CUDA stream's
        handle, or else CUDA's default; PyTorch's tensors use its current one. `out` has tensors to write into.
        """
        tensors = self._in_order(inputs)
        framework = framework_of(tensors)
        stream = framework.stream(stream)
        if out and not set(out) <= {port.name for port in self._outputs}:
            raise UsageError(f"the outputs are {[port.name for port in self._outputs]}, but `out` has {list(out)}")
        views = self._views(framework, tensors, stream)
        results: dict[str, Any] = {}
        faults: list[BaseException] = []
        kernels: list[KernelTime] = []

        def place(_: object, index: int, output: Any) -> int | None:
            try:
                port, described = self._outputs[index], output.contents
                shape = tuple(described.dims[: described.rank])
                is_given = out is not None and port.name in out
                results[port.name] = out[port.name] if out and is_given else framework.empty(shape, port.dtype)
                views.append(view := framework.view(results[port.name], port.dtype, stream))
                if is_given:
                    check_room(port, shape, view, framework.view(results[port.name], port.dtype, stream))
                return view.address or 1  # an empty tensor may have no address, and None gives up
            except BaseException as fault:  # ctypes would only print it
                faults.append(fault)
                return None

        def note(_: object, pointer: Any) -> None:
            kernel = pointer.contents
            nodes = tuple(map(text, kernel.nodes[: kernel.node_count]))
            kernels.append(KernelTime(text(kernel.kind), text(kernel.precision), nodes, kernel.milliseconds))

        is_host = framework.gpu is None
        request = _library.Call(
            self._pack([view.shape for view in views], [view.address for view in views]),
            len(views),
            (_library.CALL_HOST if is_host else 0) | (0 if graph else _library.CALL_NO_GRAPH),
            _library.PlaceOutput(place),
            _library.Profile(note) if profiler else _library.Profile(),
            stream=None if is_host else stream,
        )
        error = _library.Error()
        status = library().kiln_context_enqueue(self._handle.pointer, ctypes.byref(request), error)
        if faults:
            raise faults[0]
        _library.check(status, error)
        if is_host:
            self.wait()
        for kernel in kernels if profiler else ():
            profiler(kernel)  # type: ignore[misc]
        return {port.name: results[port.name] for port in self._outputs}

    def wait(self) -> None:
        """For all that this context has queued."""
        call(library().kiln_context_wait, self._handle.pointer)

    def warm_up(self, shapes: Mapping[str, Shape] | Sequence[Shape]) -> None:
        """Plans, compiles and allocates for the shape of each input."""
        ordered = self._in_order(shapes)
        tensors = self._pack(ordered, [0] * len(ordered))
        call(library().kiln_context_warm_up, self._handle.pointer, tensors, len(ordered))


def check_room(port: Port, shape: Shape, view: View, again: View) -> None:
    """Two views at different addresses are copies, which would take the result and be thrown away."""
    if (view.dtype, tuple(view.shape), view.address) != (port.dtype, shape, again.address):
        raise UsageError(f'`out["{port.name}"]` must be a contiguous {port.dtype} {shape}, on the inputs\' device')


class Engine:
    """A model on a device. Any number of threads may call it at once."""

    def __init__(self, model: File | bytes, *, is_quiet: bool = False, **options: Any) -> None:
        settings = Options(options) if is_quiet else Options(options).report()
        self._handle = Handle(library().kiln_engine_destroy)
        loaded = ctypes.byref(self._handle.pointer)
        if isinstance(model, bytes):
            call(library().kiln_engine_load_bytes, model, len(model), settings.pointer, loaded)
        else:
            call(library().kiln_engine_load, os.fsencode(model), settings.pointer, loaded)
        inputs = read_ports(library().kiln_engine_input, self._handle)
        gpu = library().kiln_engine_gpu(self._handle.pointer)
        self.inputs = tuple(map(describe, inputs))
        self.outputs = tuple(map(describe, read_ports(library().kiln_engine_output, self._handle)))
        self.device = text(library().kiln_engine_device(self._handle.pointer))
        self.gpu: int | None = gpu if gpu >= 0 else None
        self._input_types = [port.type for port in inputs]
        self._of_thread = threading.local()

    def create_context(self) -> Context:
        return Context(self)

    @property
    def context(self) -> Context:
        """The calling thread's own."""
        if not hasattr(self._of_thread, "context"):
            self._of_thread.context = Context(self)
        context: Context = self._of_thread.context
        return context

    def run(self, inputs: Any, **how: Any) -> dict[str, Any]:
        """As `Context.run`."""
        return self.context.run(inputs, **how)

    def __call__(self, /, *inputs: Any, **named: Any) -> dict[str, Any]:
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            return self.run({**inputs[0], **named})
        names = [port.name for port in self.inputs]
        return self.run(dict(zip(names[: len(inputs)], inputs, strict=True), **named) if named else inputs)

    def profile(self, inputs: Any) -> list[KernelTime]:
        """Times each kernel on its own."""
        kernels: list[KernelTime] = []
        self.run(inputs, profiler=kernels.append)
        return kernels


def load(model: File | bytes, **options: Any) -> Engine:
    """Opens an engine or an ONNX model, from its path or its bytes. Options are those of `kiln run`."""
    return Engine(model, **options)
