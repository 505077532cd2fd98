"""kiln.compile for a Hugging Face decoder with its cache, which becomes the engine's state. It imports transformers."""

import copy
import inspect
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from kiln import jobs
from kiln.configs import File
from kiln.errors import Report, UnsupportedError, UsageError
from kiln.inputs import Input
from kiln.pytorch import caches
from kiln.pytorch.compiled import save_whole
from kiln.pytorch.export import trace, write_onnx
from kiln.pytorch.keywords import FOR_MODULES, translate
from kiln.pytorch.reports import without_files
from kiln.pytorch.stages import EngineStage
from kiln.runtime import Context

INPUTS = ("input_ids", "attention_mask", "position_ids")
STEPS_AFTER_A_PROMPT = 3
Batch = dict[str, Tensor]


def completed(ids: Tensor, mask: Tensor | None, positions: Tensor | None, held: int) -> Batch:
    """With the model's own defaults."""
    batch, count = ids.shape
    if mask is None:
        mask = torch.ones(batch, held + count, dtype=torch.int64, device=ids.device)
    if mask.shape != (batch, held + count):
        raise UsageError(f"attention_mask is {tuple(mask.shape)}; with the cache it must be {(batch, held + count)}")
    if positions is None:
        positions = torch.arange(held, held + count, device=ids.device)
    return dict(zip(INPUTS, (ids.long(), mask.long(), positions.long().expand(batch, count)), strict=True))


def call_with_cache(model: Any, inputs: Batch, cache: Any) -> Any:
    """transformers has had two names for it."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return model(**inputs, **{name: cache}, use_cache=True, return_dict=True)


def refuse_others(arguments: Mapping[str, Any]) -> None:
    if given := [name for name, value in arguments.items() if value is not None and value is not False]:
        raise UsageError(f"a decoder that is compiled with its cache takes {', '.join(INPUTS)}, and no {given[0]}")


class Step(nn.Module):
    """The model, with its cache as tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.wrapped = model

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        cache, past = DynamicCache(), tensors[len(INPUTS) :]
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = call_with_cache(self.wrapped, dict(zip(INPUTS, tensors, strict=False)), cache)[0]
        return [result, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]


class CompiledDecoder(nn.Module):
    """For inference only. Each cache that it is called with lives in a context of its own."""

    def __init__(self, model: Any, stage: EngineStage, example: Any, report: Report) -> None:
        super().__init__()
        self.stage, self.report, self.config = stage, report, copy.deepcopy(model.config)
        self.output_class, self.output_name = type(example), next(iter(example))
        self.cache_name = "cache" if "cache" in example else "past_key_values"
        self.cache_type = example[self.cache_name].layers[0].keys.dtype
        self._idle: dict[Any, list[Context]] = {}
        # Of the model, only the code of generate() is needed, and what it reads: the configs, a device and a type.
        shell = copy.copy(model)
        shell._modules, shell._buffers, shell._forward_hooks, shell._forward_pre_hooks = {}, {}, {}, {}
        shell._parameters = {"stand_in": nn.Parameter(torch.empty(0, dtype=model.dtype, device=model.device))}
        shell.config, shell.generation_config = self.config, copy.deepcopy(getattr(model, "generation_config", None))
        object.__setattr__(self, "_shell", shell)  # and so no submodule

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_idle": {}}

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        return_dict: bool | None = None,
        past_key_values: Any = None,
        **others: Any,
    ) -> Any:
        refuse_others(others)
        given = past_key_values if cache is None else cache
        cache = DynamicCache() if given is None else given
        engine = self.stage.engine_for([input_ids])
        lease = caches.context_for(cache, len(input_ids), engine, self._idle.setdefault(engine, []))
        result = lease.context.run(completed(input_ids, attention_mask, position_ids, lease.length))["result"]
        lease.length += input_ids.shape[1]
        caches.move_in(cache, lease, input_ids, self.cache_type)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        is_dropped = use_cache is False and given is None
        output = self.output_class(
            **{self.output_name: result[:, kept], self.cache_name: None if is_dropped else cache}
        )
        return output.to_tuple() if return_dict is False else output

    def generate(self, *arguments: Any, **options: Any) -> Any:
        """The model's own, with each step in kiln."""
        shell = copy.copy(object.__getattribute__(self, "_shell"))
        shell.forward = self.forward
        return shell.generate(*arguments, **options)

    def save_engine(self, path: File) -> Path:
        """For the command and the C library. It remembers its state."""
        return save_whole(path, lambda draft: shutil.copyfile(self.stage.path, draft))


def stream_of(model: Any, prompts: Iterable[Any], no_state: Batch) -> Iterator[Batch]:
    """Each prompt from an empty cache, and then a few of the tokens that follow it."""
    for prompt in [prompts] if isinstance(prompts, (Tensor, Mapping)) else prompts:
        given = prompt if isinstance(prompt, Mapping) else {"input_ids": prompt}
        ids, cache = given["input_ids"].to(model.device), DynamicCache()
        mask = given["attention_mask"].to(model.device) if "attention_mask" in given else None
        step = completed(ids, mask, None, 0)
        yield step | {name: tensor.new_empty(len(ids), *tensor.shape[1:]) for name, tensor in no_state.items()}
        for _ in range(STEPS_AFTER_A_PROMPT):
            with torch.no_grad():
                output = call_with_cache(model, step, cache)
            ids = output.logits[:, -1:].argmax(-1) if "logits" in output else ids[:, -1:]
            mask = nn.functional.pad(step["attention_mask"], (0, 1), value=1)
            yield (step := completed(ids, mask, None, cache.get_seq_length()))


def shapes_at(no_state: Batch, batch: int, count: int, held: int) -> dict[str, tuple[int, ...]]:
    shapes = dict(zip(INPUTS, [(batch, count), (batch, held + count), (batch, count)], strict=True))
    return shapes | {name: (batch, tensor.shape[1], held, tensor.shape[3]) for name, tensor in no_state.items()}


def export_step(model: Any, path: Path, truncates: bool) -> tuple[Any, Batch]:
    """Gives an output of the model's, and its cache with no tokens. Tracing would fix an extent of 0 or 1."""
    ids = torch.zeros(2, 3, dtype=torch.int64, device=model.device)
    with torch.no_grad():
        example = call_with_cache(model, {"input_ids": ids}, cache := DynamicCache(config=model.config))
    caches.check_kind(cache)
    past = caches.named_state(cache)
    tensors = [*completed(ids.new_zeros(2, 4), None, None, 3).values(), *past.values()]
    exported = trace(Step(model), [t.contiguous() for t in tensors], [[0, 1]] * len(INPUTS) + [[0, 2]] * len(past))
    outputs = ["result", *(name.replace("past", "present") for name in past)]
    write_onnx(exported, [*INPUTS, *past], outputs, path, truncates)
    return example, {name: tensor[:, :, :0] for name, tensor in past.items()}


def read_call(model: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    call = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | dict(kwargs)
    caches.check_kind(call.pop("cache" if "cache" in call else "past_key_values", None))
    if getattr(model.config, "is_encoder_decoder", False) or "input_ids" not in call:
        raise UnsupportedError("kiln.compile takes a cache only with input_ids, for a model that is a decoder alone")
    free = (*INPUTS, "use_cache", "logits_to_keep", "return_dict")
    refuse_others({name: value for name, value in call.items() if name not in free})
    return call


def compile_decoder(model: Any, args: Any, kwargs: Mapping[str, Any], options: dict[str, Any]) -> CompiledDecoder:
    ids, capacity = read_call(model, args, kwargs)["input_ids"], options.pop("max_cache_len", None)
    settings = translate(options)
    truncates = bool({name: settings.pop(name, None) for name in FOR_MODULES}["truncate_double"])
    low, usual, high = ids.range if isinstance(ids, Input) else ((1, 1), ids.shape, (len(ids), capacity))
    if isinstance(ids, Tensor):
        settings.setdefault("data", [ids[:, : max(1, capacity - STEPS_AFTER_A_PROMPT)] if capacity else ids])
    modes, report = {module: module.training for module in model.modules()}, Report()
    try:
        with tempfile.TemporaryDirectory(prefix="kiln-") as name:
            onnx = Path(name) / "decoder.onnx"
            example, no_state = export_step(model.eval(), onnx, truncates)
            for option in settings.keys() & {"data", "validate"}:
                settings[option] = stream_of(model, settings[option], no_state)
            if capacity:
                settings["min_shapes"] = shapes_at(no_state, low[0], 1, 0)
                settings["opt_shapes"] = shapes_at(no_state, usual[0], 1, capacity // 2)
                settings["max_shapes"] = shapes_at(no_state, high[0], high[1], capacity)
            elif "data" not in settings:
                settings["shapes"] = shapes_at(no_state, usual[0], 1, usual[1])
            settings = {"device": str(model.device)} | settings | {"state": {"past.*": "present.*"}}
            engine = jobs.build(onnx, Path(name) / "decoder.kiln", on_report=report.update, **settings)
            stage = EngineStage(engine.open("rb"), [], False, options.get("device") and settings["device"])
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    return CompiledDecoder(model, stage, example, without_files(report))
