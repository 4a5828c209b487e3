"""Gives each tensor of a checkpoint its place in the model. Only the vectors are read."""

import re
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxaclnn.models import tensors
from jaxaclnn.models.checkpoint import Checkpoint
from jaxaclnn.models.files import FETCH_AGAIN, ModelError
from jaxaclnn.models.matrices import Module, Unread
from jaxaclnn.models.model import Experts, Latent, Layer, Projection
from jaxaclnn.models.tensors import Modules, Stored

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"
# The first follows from the config, and the others serve only to round activations or a cache.
_NOT_NEEDED = re.compile(r".*\.(rotary_emb\.inv_freq|(q|k|v|prob|input|input_global)_scale)")


class Matched(NamedTuple):
    embedding: Stored  # the head's own tensor, if they are one
    layers: list[Layer]  # with an `Unread` for each matrix
    norm: np.ndarray
    head: Module


def matched(found: Checkpoint) -> Matched:
    config, modules = found.config, _modules(found)
    whole = _Matcher(found, modules, "")
    embedding, head = whole.embedding_and_head()
    layers = [
        _Matcher(found, modules, f"model.layers.{number}.").layer(number)
        for number in range(len(config.windows))
    ]
    norm = whole.vector("model.norm", config.hidden_size)
    # One that is left belongs to a model that this one is not.
    for tensor in (x for module in modules.values() for x in module.values()):
        raise ModelError(f"{tensor.path} has {tensor.name}, which the model has no use for")
    return Matched(embedding, layers, norm, head)


def _modules(found: Checkpoint) -> Modules:
    """Without the spare layers, and without tensors that change nothing."""
    modules, layers = tensors.modules(tensors.files(found.folder)), len(found.config.windows)
    numbers = {x: int(n[1]) for x in modules if (n := re.match(r"model\.layers\.(\d{1,9})", x))}
    if (count := max(numbers.values(), default=0) + 1) > layers + found.spare_layers:
        raise ModelError(
            f"the weights have {count} layers and config.json has {layers}: {FETCH_AGAIN}"
        )
    return {
        name: {part: x for part, x in own.items() if x.size and not _NOT_NEEDED.fullmatch(x.name)}
        for name, own in modules.items()
        if numbers.get(name, 0) < layers
    }


class _Matcher:
    """Takes the tensors whose names start with `prefix` out of `modules`."""

    def __init__(self, found: Checkpoint, modules: Modules, prefix: str) -> None:
        self.found, self.config, self.modules, self.prefix = found, found.config, modules, prefix

    def embedding_and_head(self) -> tuple[Stored, Module]:
        """A stored head that differs from the embedding counts, tied or not."""
        tied, k, n = self.config.tied, self.config.hidden_size, self.config.vocabulary
        name = _HEAD if tied and self.has(_HEAD) and not self.has(_EMBEDDING) else _EMBEDDING
        table = self.tensor(name, "weight").require_floats(n, k)
        if self.has(_HEAD):
            head = self.module(_HEAD, k, n)
            if not (tied and head.floats and head.floats.equals(table)):
                return table, head
        elif not tied:
            raise self.absent(_HEAD, ", or set tie_word_embeddings if the embedding is the head")
        return table, Module(_HEAD, {"weight": table}, k, n)

    def layer(self, number: int) -> Layer:
        config, hidden = self.config, self.config.hidden_size
        parts = self.latent_attention(config.latent) if config.latent else self.attention()
        if number in config.dense_layers:
            parts["shared"] = self.mlp("mlp", config.dense_size)
        else:
            parts |= self.router() | {"experts": self.experts()}
            if config.shared_size:
                parts["shared"] = self.mlp("mlp.shared_experts", config.shared_size)
        parts["attention_norm"] = self.vector("input_layernorm", hidden)
        parts["mlp_norm"] = self.vector("post_attention_layernorm", hidden)
        return Layer(config.windows[number], **parts)

    def attention(self) -> dict[str, Any]:
        config = self.config
        queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
        widths = {f"self_attn.{x}_proj": queries if x == "q" else keys for x in "qkv"}
        parts = self.into_and_out_of_attention(widths, queries)
        if config.qk_norm:
            sizes = (queries, keys) if config.qk_norm == "all heads" else (config.head_size,) * 2
            parts["query_norm"] = self.vector("self_attn.q_norm", sizes[0])
            parts["key_norm"] = self.vector("self_attn.k_norm", sizes[1])
        if config.sinks:
            parts["sinks"] = self.vector("self_attn", config.heads, part="sinks")
        return parts

    def latent_attention(self, latent: Latent) -> dict[str, Any]:
        heads, size = self.config.heads, self.config.head_size
        query = "self_attn.q_a_proj" if latent.query_rank else "self_attn.q_proj"
        widths = {query: latent.query_rank or heads * size}
        widths["self_attn.kv_a_proj_with_mqa"] = latent.rank + latent.rotated_size
        parts = self.into_and_out_of_attention(widths, heads * latent.value_size)
        expanded = {"self_attn.kv_b_proj": heads * (size - latent.rotated_size + latent.value_size)}
        parts["latent_up"] = self.projection(latent.rank, expanded, heads=heads)
        parts["key_norm"] = self.vector("self_attn.kv_a_layernorm", latent.rank)
        if latent.query_rank:
            queries = {"self_attn.q_b_proj": heads * size}
            parts["query_up"] = self.projection(latent.query_rank, queries)
            parts["query_norm"] = self.vector("self_attn.q_a_layernorm", latent.query_rank)
        return parts

    def into_and_out_of_attention(self, widths: dict[str, int], heard: int) -> dict[str, Any]:
        config, out = self.config, {"self_attn.o_proj": self.config.hidden_size}
        biased = {*widths, *out} if config.attention_bias else set()
        if config.latent:
            biased.discard("self_attn.q_proj")
        return {
            "qkv": self.projection(config.hidden_size, widths, biased),
            "out": self.projection(heard, out, biased),
        }

    def mlp(self, name: str, size: int) -> tuple[Projection, Projection]:
        hidden = self.config.hidden_size
        return (
            self.projection(hidden, {f"{name}.gate_proj": size, f"{name}.up_proj": size}),
            self.projection(size, {f"{name}.down_proj": hidden}),
        )

    def router(self) -> dict[str, Any]:
        config, names = self.config, self.found.family.router
        name, count = names[0], config.experts  # adapters know it by the first
        if not self.has(name):
            self.modules[self.prefix + name] = self.modules.pop(self.prefix + self.one_of(names))
        parts: dict[str, Any] = {}
        if config.router.scoring == "sigmoid":
            parts["choice_bias"] = self.vector(name, count, part="e_score_correction_bias")
        biased = names if config.expert_bias else ()
        parts["router"] = self.projection(config.hidden_size, {name: count}, biased, role="router")
        return parts

    def experts(self) -> Experts:
        family, hidden, inner = self.found.family, self.config.hidden_size, self.config.expert_size
        up_bias = down_bias = None
        if family.each_expert and self.has(family.each_expert[0].format(0)):
            ups = self.each_expert(family.each_expert[:2], hidden, inner)
            down = self.each_expert(family.each_expert[2:], inner, hidden)
        else:
            ups, up_bias = self.all_experts(self.one_of(family.up), hidden, 2 * inner)
            down, down_bias = self.all_experts(self.one_of(family.down), inner, hidden)
        unread: Any = Unread(ups, "ups"), Unread(down, "down")
        return Experts(unread[0], unread[1], (family.up[0], family.down[0]), up_bias, down_bias)

    def each_expert(self, names: Sequence[str], k: int, n: int) -> list[list[Module]]:
        return [[self.module(x.format(i), k, n) for x in names] for i in range(self.config.experts)]

    def all_experts(self, name: str, k: int, n: int) -> tuple[list[list[Module]], Any]:
        """From tensors whose first axis is the experts', with their bias."""
        count, inputs_first = self.config.experts, self.found.family.inputs_first
        bias = self.vector(name, count, n, part="bias") if self.config.expert_bias else None
        stored = self.matrix(name, *((count, k, n) if inputs_first else (count, n, k)))
        for tensor in stored.values():
            if tensor.shape[:1] != (count,):
                raise ModelError(f"{tensor.name} is {tensor.shape}, not {count} experts' own")
        each = ({part: x.at(i) for part, x in stored.items()} for i in range(count))
        return [[Module(self.prefix + name, own, k, n, inputs_first)] for own in each], bias

    def projection(
        self, k: int, widths: dict[str, int], biased: Container[str] = (), **how: Any
    ) -> Projection:
        biases = {x: self.vector(x, n, part="bias") for x, n in widths.items() if x in biased}
        unread: Any = Unread([[self.module(name, k, n) for name, n in widths.items()]], **how)
        bias: Any = None
        if biases:
            bias = np.concatenate([biases.get(x, np.zeros(n, "f4")) for x, n in widths.items()])
        return Projection(unread, tuple(widths.items()), bias)

    def module(self, name: str, k: int, n: int) -> Module:
        return Module(self.prefix + name, self.matrix(name, n, k), k, n)

    def matrix(self, name: str, *shape: int) -> dict[str, Stored]:
        """One tensor of floats of this shape, or all of a quantized module's."""
        own = self.modules.get(self.prefix + name, {})
        if not own or ("weight" in own and own["weight"].is_float):
            return {"weight": self.tensor(name, "weight").require_floats(*shape)}
        if self.found.quantization is None:
            found = " and ".join(f"{part} in {x.dtype}" for part, x in own.items())
            raise ModelError(
                f"{self.prefix}{name} has {found}, but no weight in floats of 16 bits or more, "
                f"and config.json has no quantization_config: {FETCH_AGAIN}"
            )
        return self.modules.pop(self.prefix + name)

    def vector(self, name: str, *shape: int, part: str = "weight") -> np.ndarray:
        return self.tensor(name, part).require_floats(*shape).read().astype(np.float32)

    def tensor(self, name: str, part: str) -> Stored:
        if part not in self.modules.get(self.prefix + name, {}):
            raise self.absent(f"{name}.{part}")
        return self.modules[self.prefix + name].pop(part)

    def has(self, name: str) -> bool:
        return bool(self.modules.get(self.prefix + name))

    def one_of(self, names: Sequence[str]) -> str:
        for name in filter(self.has, reversed(names)):
            return name
        raise self.absent(names[-1])

    def absent(self, name: str, advice: str = "") -> ModelError:
        return ModelError(
            f"no safetensors file in {self.found.folder} has {self.prefix}{name}: "
            f"fetch them all again{advice}"
        )
