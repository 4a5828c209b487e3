"""Adapters in PEFT's format: adapter_config.json and adapter_model.safetensors."""

import json
import os
import re
import uuid
from pathlib import Path
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxaclnn.errors import require
from jaxaclnn.models import tensors
from jaxaclnn.models.adapters import Adapter, Adapters, checked, for_each_stack, shapes
from jaxaclnn.models.checkpoint import ADAPTER
from jaxaclnn.models.files import ModelError, damaged, read_json
from jaxaclnn.models.model import Layer, Model
from jaxaclnn.models.settings import Settings

_Factors: TypeAlias = tuple[np.ndarray, np.ndarray]  # one layer's `a` and `b`
_TENSORS = "adapter_model.safetensors"
# Entries that are read, or that do not change what a saved adapter computes. Others must be unset.
_KNOWN = (
    "peft_type r lora_alpha rank_pattern alpha_pattern use_rslora init_lora_weights bias "
    "target_modules target_parameters exclude_modules layers_to_transform layers_pattern "
    "task_type base_model_name_or_path revision auto_mapping peft_version inference_mode "
    "lora_dropout eva_config megatron_core qalora_group_size"
)


def save_adapters(model: Model, adapters: Adapters, folder: str | os.PathLike[str]) -> None:
    """Writes them for PEFT and for `load_adapters`. If it is cut off, earlier ones stay whole."""
    require(checked(model, adapters), "adapters", None, "those to save")
    arrays, ranks, parameters = {}, {}, set()

    def add(stack: Layer, layers: range, own: dict[str, Adapter]) -> None:
        for name, adapter in own.items():
            module = _module(stack, name, bool(stack.experts and stack.experts.names[1] in own))
            for number, a, b in zip(layers, *(np.asarray(x, "f4") for x in adapter), strict=True):
                layer, target = f"model.layers.{number}", _target(stack, name)
                ranks[f"{layer}.{target}"] = a.shape[-1]
                parameters.update([f"{layer}.{target}"] * _is_parameter(stack, name))
                first, second = _keys(layer, module)
                arrays[first] = a.mT.reshape(-1, a.shape[1]).copy()
                arrays[second] = b.T.reshape(b.shape[2], -1).copy()

    for_each_stack(add, model, adapters)
    require(ranks, "adapters", "none in any layer", "some to save")
    rank = max(ranks.values())
    others = {re.escape(name): own for name, own in ranks.items() if own != rank}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank}
    config |= {"rank_pattern": others, "alpha_pattern": others}
    config["target_modules"] = sorted(set(ranks) - parameters)
    config["target_parameters"] = sorted(parameters)
    _write(Path(folder).expanduser(), config, arrays)


def load_adapters(model: Model, folder: str | os.PathLike[str]) -> Adapters:
    """Reads plain LoRA adapters that PEFT or `save_adapters` wrote, with their scale in `b`.

    Raises:
        ModelError: with one line that names a file, a setting or a tensor that does not fit.
    """
    checked(model, None)
    path = Path(folder).expanduser()
    stored, metadata = tensors.header(path / _TENSORS)
    if not stored:
        raise ModelError(f"{path / _TENSORS} holds no adapter: save it again")
    pending = path / f".{metadata.get('save')}.json"
    settings = _settings(pending if os.path.exists(pending) else path / ADAPTER)

    def of_stack(stack: Layer, layers: range) -> dict[str, Adapter]:
        each = {
            name: [_taken(stored, settings, stack, number, name, shape) for number in layers]
            for name, shape in shapes(model, stack).items()
        }
        return {name: _stacked(own) for name, own in each.items() if any(own)}

    adapters = for_each_stack(of_stack, model)
    for x in stored.values():
        raise ModelError(f"{x.path} has {x.name} of {x.shape}, which fits nothing in this model")
    return adapters


def _taken(
    stored: dict[str, tensors.Stored],
    settings: Settings,
    stack: Layer,
    number: int,
    name: str,
    shape: tuple[int, int, int],
) -> _Factors | None:
    """One module's in one layer. Only their shapes tell the experts' two matrices apart."""
    (e, k, n), layer = shape, f"model.layers.{number}"
    target = f"{layer}.{_target(stack, name)}"
    rank = _setting_for(settings, "r", "rank_pattern", target).size("r")
    alpha = _setting_for(settings, "lora_alpha", "alpha_pattern", target).number("lora_alpha")
    scale = alpha / (rank**0.5 if settings.flag("use_rslora") else rank)
    for wrapped in (False, True):
        keys = _keys(layer, _module(stack, name, wrapped))
        if [x in stored and stored[x].shape for x in keys] == [(e * rank, k), (n, e * rank)]:
            a, b = (x.require_floats(*x.shape).read().astype("f4") for x in map(stored.pop, keys))
            return a.reshape(e, rank, k).mT, b.reshape(n, rank, e).T * scale
    return None


def _keys(layer: str, module: str) -> list[str]:
    return [f"base_model.model.{layer}.{module}.lora_{x}.weight" for x in "AB"]


def _is_parameter(stack: Layer, name: str) -> bool:
    """Whether transformers holds the matrix as a bare parameter, and not in a linear module."""
    return _target(stack, name) != name or bool(stack.experts and name in stack.experts.names)


def _target(stack: Layer, name: str) -> str:
    is_router = stack.router is not None and name == stack.router.widths[0][0]
    return f"{name}.weight" if is_router else name


def _module(stack: Layer, name: str, wrapped: bool) -> str:
    """Where PEFT keeps the factors. It wraps the experts for `up`, and then again for `down`."""
    if stack.experts is None or name not in stack.experts.names:
        return name
    return name.rpartition(".")[0] + ".base_layer" * (wrapped and name == stack.experts.names[0])


def _settings(path: Path) -> Settings:
    settings = Settings(path, {"r": 8, "lora_alpha": 8} | read_json(path))
    settings.only("peft_type", "LORA")
    settings.only("bias", "none", None)
    # Other starts change the frozen weights too.
    settings.only("init_lora_weights", True, False, "gaussian", "eva", "orthogonal", None)
    for name, value in settings.entries.items():
        if value and name not in _KNOWN.split():
            settings.only(name, None)
    return settings


def _setting_for(settings: Settings, name: str, patterns: str, target: str) -> Settings:
    """With the first pattern's value that matches the end of `target`, if one does."""
    settings.require(isinstance(given := settings.get(patterns) or {}, dict), patterns)
    try:
        matching = [x for key, x in given.items() if re.fullmatch(rf"(.*\.)?({key})", target)]
    except re.error as error:
        raise damaged(settings.path, error) from None
    return Settings(settings.path, {name: matching[0]}) if matching else settings


def _stacked(adapters: list[_Factors | None]) -> Adapter:
    """Zeros fill up a lower rank, and stand for a layer without one."""
    widest = max((x for x in adapters if x), key=lambda x: x[0].shape[2])
    a, b = (np.zeros((len(adapters), *x.shape), np.float32) for x in widest)
    for place, adapter in enumerate(adapters):
        if adapter:
            rank = adapter[0].shape[2]
            a[place, ..., :rank], b[place, :, :rank] = adapter
    return Adapter(jnp.asarray(a), jnp.asarray(b))


def _write(folder: Path, config: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Two files cannot be replaced at once, so the tensors name the settings that go with them."""
    save = uuid.uuid4().hex
    contents = {
        folder / f".{save}.safetensors": safetensors.numpy.save(
            arrays, {"format": "pt", "save": save}
        ),
        folder / f".{save}.json": json.dumps(config, indent=2).encode(),
    }
    new_tensors, new_config = contents
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for path, data in contents.items():
            with path.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
    except BaseException:
        for path in contents:
            path.unlink(missing_ok=True)
        raise
    new_tensors.replace(folder / _TENSORS)
    new_config.replace(folder / ADAPTER)
