"""Engines, and running them on tensors where they lie."""

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kiln import _library
from kiln._dlpack import View
from kiln._frameworks import NUMPY, NumPy, framework_of, is_read_only
from kiln._library import Handle, call, library, text
from kiln._options import Options
from kiln.configs import File
from kiln.errors import UsageError

# ONNX's numbers and NumPy's names. In memory a 4-bit element takes a whole byte.
TYPES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"}
TYPES |= {10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16", 17: "float8_e4m3fn"}
TYPES |= {19: "float8_e5m2", 21: "uint8", 22: "int8"}
MOST_AXES = 8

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
class State:
    """An input that a context keeps, and the output that replaces it. It may grow along an axis, up to a capacity."""

    input: Port
    output: str
    axis: int | None
    capacity: int | None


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


def describe_state(state: Any) -> State:
    axis = state.axis if state.axis >= 0 else None
    return State(describe(state.input.contents), text(state.output), axis, state.capacity or None)


class Outputs:
    """Finds room for the outputs of one call at a time, when the library asks."""

    def __init__(self, ports: tuple[Port, ...]) -> None:
        self.ports, self.names, self.stream = ports, [port.name for port in ports], 0
        self.forget()

    def forget(self) -> None:
        self.framework: NumPy = NUMPY
        self.given: Mapping[str, Any] = {}
        self.tensors: dict[str, Any] = dict.fromkeys(self.names)
        self.views: list[View] = []
        self.fault: BaseException | None = None

    def place(self, _: object, index: int, output: Any) -> int | None:
        try:
            port, described = self.ports[index], output[0]
            shape = tuple(described.dims[: described.rank])
            if port.name in self.given:
                self.tensors[port.name], address = self.given[port.name], self.address_of_given(port, shape)
            else:
                self.tensors[port.name], address = self.framework.allocate(shape, port.dtype, self.stream)
            return address or 1  # an empty tensor may have no address, and None gives up
        except BaseException as fault:  # ctypes would only print it
            self.fault = fault
            return None

    def address_of_given(self, port: Port, shape: Shape) -> int:
        """Two views at different addresses are copies, which would take the result and be thrown away."""
        if is_read_only(self.given[port.name]):
            raise UsageError(f'`out["{port.name}"]` is read-only')
        self.views += [self.framework.view(self.given[port.name], port.dtype, self.stream) for _ in range(2)]
        view, again = self.views[-2:]
        if (view.dtype, tuple(view.shape), view.address) != (port.dtype, shape, again.address):
            raise UsageError(f'`out["{port.name}"]` must be a contiguous {port.dtype} {shape}, on the inputs\' device')
        return view.address


def read_kernel(kernel: Any) -> KernelTime:
    nodes = tuple(map(text, kernel.nodes[: kernel.node_count]))
    return KernelTime(text(kernel.kind), text(kernel.precision), nodes, kernel.milliseconds)


class Context:
    """What one call at a time needs. Engines make them."""

    def __init__(self, engine: "Engine") -> None:
        self._inputs, self._required = engine.inputs + engine.optional_inputs, len(engine.inputs)
        self._gpu, self._types, self._outputs = engine.gpu, engine._types, Outputs(engine.outputs)
        self._states, self._state_types = engine.states, engine._state_types
        self._handle = Handle(library().kiln_context_destroy, engine._handle)
        call(library().kiln_context_create, engine._handle.pointer, ctypes.byref(self._handle.pointer))
        # Making these costs more than the rest of a call, so they last.
        self._lock, self._error = threading.Lock(), _library.Error()
        self._dims = [(ctypes.c_int64 * MOST_AXES)() for _ in self._inputs]
        array = (_library.Tensor * len(self._dims))(
            *map(_library.Tensor, engine._types, itertools.repeat(0), self._dims)
        )
        self._tensors = list(array)
        self._request = _library.Call(array, len(array), 0, _library.PlaceOutput(self._outputs.place))
        self._enqueue = functools.partial(
            library().kiln_context_enqueue, self._handle.pointer, ctypes.byref(self._request), self._error
        )

    def _in_order(self, inputs: Any) -> Sequence[Any]:
        """None stands for an optional input that keeps its default. Those at the end may be missing."""
        if isinstance(inputs, (list, tuple)) and self._required <= len(inputs) <= len(self._inputs):
            return inputs
        names = [port.name for port in self._inputs]
        required, optional = names[: self._required], names[self._required :]
        if isinstance(inputs, Mapping):
            if set(required) <= set(inputs) <= set(names):
                return [inputs.get(name) for name in (names if len(inputs) > len(required) else required)]
        elif not isinstance(inputs, (list, tuple)) and self._required <= 1 <= len(names):
            return [inputs]
        count = len(inputs) if isinstance(inputs, (list, tuple)) else 1
        given = list(inputs) if isinstance(inputs, Mapping) else count
        others = f", and optionally {optional}" if optional else ""
        raise UsageError(f"the inputs are {required}{others}, but {given} were given")

    def _set_input(self, index: int, shape: Sequence[int], address: int) -> None:
        if len(shape) > MOST_AXES:
            raise UsageError(f'input "{self._inputs[index].name}" has more than {MOST_AXES} axes')
        self._dims[index][: len(shape)] = shape  # type: ignore[call-overload]
        tensor = self._tensors[index]
        tensor.type, tensor.rank, tensor.data = self._types[index], len(shape), address

    def _take_lock(self) -> None:
        if not self._lock.acquire(blocking=False):
            raise UsageError("the context is in use; give each thread its own")

    def _queue(self, framework: NumPy, tensors: Sequence[Any], stream: int, graph: bool) -> None:
        request, is_host = self._request, framework.gpu is None
        if not is_host and framework.gpu != self._gpu:
            place = "the CPU" if self._gpu is None else f"cuda:{self._gpu}"
            raise UsageError(f"the tensors are on cuda:{framework.gpu}, and the engine is on {place}")
        request.input_count = len(tensors)
        for index, tensor in enumerate(tensors):
            port = self._inputs[index]
            if tensor is None and index >= self._required:
                self._tensors[index].type = 0
                continue
            self._outputs.views.append(view := framework.view(tensor, port.dtype, stream))
            if view.dtype != port.dtype:
                raise UsageError(f'input "{port.name}" is {port.dtype}, but {view.dtype} was given')
            self._set_input(index, view.shape, view.address)
        request.flags = (_library.CALL_HOST if is_host else 0) | (0 if graph else _library.CALL_NO_GRAPH)
        request.stream = None if is_host else stream
        if status := self._enqueue():
            if self._outputs.fault:
                raise self._outputs.fault
            _library.check(status, self._error)
        if is_host and self._gpu is not None:
            self.wait()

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
        handle, or else CUDA's default; PyTorch's tensors use its current one. `out` has tensors to write into,
        which must be writable and overlap no other tensor of the call.
        """
        tensors, outputs = self._in_order(inputs), self._outputs
        framework = framework_of(tensors)
        stream = framework.stream(stream)
        if out and not out.keys() <= outputs.tensors.keys():
            raise UsageError(f"the outputs are {list(outputs.tensors)}, but `out` has {list(out)}")
        kernels: list[KernelTime] = []
        self._take_lock()
        try:
            outputs.framework, outputs.stream, outputs.given = framework, stream, out or {}
            if profiler:
                self._request.profile = _library.Profile(lambda _, kernel: kernels.append(read_kernel(kernel[0])))
            self._queue(framework, tensors, stream, graph)
            results = outputs.tensors
        finally:
            outputs.forget()
            if profiler:
                self._request.profile = _library.Profile()
            self._lock.release()
        if profiler:
            for kernel in kernels:
                profiler(kernel)
        return results

    def wait(self) -> None:
        """For all that this context has queued."""
        call(library().kiln_context_wait, self._handle.pointer)

    def warm_up(self, shapes: Mapping[str, Shape] | Sequence[Shape]) -> None:
        """Plans, compiles and allocates for the shape of each input."""
        self._take_lock()
        try:
            for index, shape in enumerate(self._in_order(shapes)[: self._required]):
                self._set_input(index, shape, 0)
            call(library().kiln_context_warm_up, self._handle.pointer, self._request.inputs, self._required)
        finally:
            self._lock.release()

    def _state_index(self, name: str) -> int:
        names = [state.input.name for state in self._states]
        if name not in names:
            raise UsageError(f'"{name}" is no state; the engine has {names}')
        return names.index(name)

    def set_state(self, values: Mapping[str, Any]) -> None:
        """By the names of the inputs. Those that are left out stay as they are. Tensors go by way of the host."""
        for index, value in [(self._state_index(name), value) for name, value in values.items()]:
            port, on_host = self._states[index].input, value.cpu() if hasattr(value, "cpu") else value
            framework = framework_of([on_host])
            if framework.gpu is not None:
                raise UsageError(f'the state "{port.name}" must be given in host memory')
            view = framework.view(on_host, port.dtype, 0)
            if view.dtype != port.dtype:
                raise UsageError(f'the state "{port.name}" is {port.dtype}, but {view.dtype} was given')
            dims = (ctypes.c_int64 * len(view.shape))(*view.shape)
            tensor = _library.Tensor(self._state_types[index], len(dims), dims, view.address)
            call(library().kiln_context_set_state, self._handle.pointer, index, ctypes.byref(tensor))

    def _read_state(self, index: int) -> Any:
        found = ctypes.POINTER(_library.Tensor)()
        call(library().kiln_context_read_state, self._handle.pointer, index, ctypes.byref(found))
        shape = tuple(found.contents.dims[: found.contents.rank])
        array, address = NUMPY.allocate(shape, self._states[index].input.dtype, 0)
        if array.nbytes:
            ctypes.memmove(address, found.contents.data, array.nbytes)
        return array

    def read_state(self, *names: str) -> dict[str, Any]:
        """Copies, as NumPy arrays, of those that are named, or else of all."""
        names = names or tuple(state.input.name for state in self._states)
        self._take_lock()
        try:
            return {name: self._read_state(self._state_index(name)) for name in names}
        finally:
            self._lock.release()

    def reset_state(self) -> None:
        """Every state goes back to its start: zeros, or empty if it grows."""
        call(library().kiln_context_reset_state, self._handle.pointer)

    def truncate_state(self, length: int) -> None:
        """Every state that grows keeps its first `length` places."""
        call(library().kiln_context_truncate_state, self._handle.pointer, int(length))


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
        optional_inputs = read_ports(library().kiln_engine_optional_input, self._handle)
        gpu = library().kiln_engine_gpu(self._handle.pointer)
        self.inputs = tuple(map(describe, inputs))
        self.optional_inputs = tuple(map(describe, optional_inputs))
        self.outputs = tuple(map(describe, read_ports(library().kiln_engine_output, self._handle)))
        states = read_ports(library().kiln_engine_state, self._handle)
        self.states = tuple(map(describe_state, states))
        self._state_types = [state.input.contents.type for state in states]
        self.device = text(library().kiln_engine_device(self._handle.pointer))
        self.gpu: int | None = gpu if gpu >= 0 else None
        self._types = [port.type for port in inputs + optional_inputs]
        self._of_thread = threading.local()
        # Allocating on a GPU can take many times as long as a call, so the first caller finds a context ready.
        has_range = any(port.min_shape != port.max_shape for port in self.inputs)
        self._spare_contexts = [Context(self)] if has_range and self.gpu is not None else []

    def create_context(self) -> Context:
        try:
            return self._spare_contexts.pop()
        except IndexError:
            return Context(self)

    @property
    def context(self) -> Context:
        """The calling thread's own."""
        if not hasattr(self._of_thread, "context"):
            self._of_thread.context = self.create_context()
        context: Context = self._of_thread.context
        return context

    def run(self, inputs: Any, **how: Any) -> dict[str, Any]:
        """As `Context.run`."""
        return self.context.run(inputs, **how)

    def __call__(self, /, *inputs: Any, **named: Any) -> dict[str, Any]:
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            return self.run({**inputs[0], **named})
        names = [port.name for port in self.inputs + self.optional_inputs] if named else []
        return self.run(dict(zip(names[: len(inputs)], inputs, strict=True), **named) if named else inputs)

    def profile(self, inputs: Any) -> list[KernelTime]:
        """Times each kernel on its own."""
        kernels: list[KernelTime] = []
        self.run(inputs, profiler=kernels.append)
        return kernels


def load(model: File | bytes, **options: Any) -> Engine:
    """Opens an engine or an ONNX model, from its path or its bytes. Options are those of `kiln run`."""
    return Engine(model, **options)
