"""Loads a model. All names and shapes are matched first, and then the weights are read."""

import functools
import os
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from tqdm import tqdm

from jaxaclnn.core import arguments
from jaxaclnn.errors import require
from jaxaclnn.models import checkpoint, matrices, memory, stacks, tensors
from jaxaclnn.models.checkpoint import Checkpoint
from jaxaclnn.models.files import FETCH_AGAIN, ModelError
from jaxaclnn.models.matrices import Module
from jaxaclnn.models.model import Experts, Layer, Model, Projection
from jaxaclnn.models.tensors import Stored

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"
# The first follows from the config, and the others serve only to round activations or a cache.
_NOT_NEEDED = re.compile(r".*\.(rotary_emb\.inv_freq|(q|k|v|prob)_scale)")


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    weights: str | None = None,
    dtype: DTypeLike = jnp.float32,
    revision: str | None = None,
) -> Model:
    """Reads a checkpoint from a folder, or else from Hugging Face. Nothing in it is executed.

    Args:
        weights: None keeps the checkpoint's own, packed if they are quantized. "w4a16" rounds
            float experts to int4, and float projections and the output head to int8. "w4a8" also
            rounds the activations to int8 wherever weights take them, and so has no gradient.
        dtype: the activations' type: float32, bfloat16 or float16.
        revision: a branch, a tag or a commit on the hub.

    Raises:
        ModelError: with one line that names what cannot be found, read or run.
    """
    arguments.one_of("weights", weights, (None, "w4a16", "w4a8"))
    names = [x for known in arguments.FLOATS for x in (known, np.dtype(known).name)]
    require(any(dtype == x for x in names), "dtype", dtype, "float32, bfloat16 or float16")
    return read(checkpoint.find(os.fspath(name_or_folder), revision), weights, dtype)


def read(found: Checkpoint, weights: str | None = None, dtype: DTypeLike = jnp.float32) -> Model:
    reader = _Reader(found, rounds=weights is not None, dtype=np.dtype(dtype))
    ends = reader.ends()
    layers = [reader.layer(number) for number in range(len(found.config.windows))]
    reader.require_all_taken()
    needed = sum(x.nbytes for x in jax.tree.leaves((ends, layers)))
    memory.require_room(needed, "the weights take", "use a smaller or a quantized model")

    with tqdm(desc="loading", total=len(layers), unit="layer") as bar:

        def read_layer(number: int) -> Layer:
            layer = _read_all(layers[number])
            bar.update()
            return layer

        # These come first, since rounding the head takes room that the layers will need.
        embedding, norm, head = jax.device_put(_read_all(ends))
        kinds = [(tree, [x.kind for x in leaves]) for leaves, tree in map(jax.tree.flatten, layers)]
        loops = tuple(
            tuple(jax.device_put(stacks.stacked(read_layer, own, "layers")) for own in loop)
            for loop in stacks.loops(kinds)
        )
    return Model(found.config, embedding, loops, norm, head, reader.dtype, weights == "w4a8")


@dataclass(frozen=True)
class _Unread:
    """A leaf of the model. Those of equal `kind` give arrays that can be stacked."""

    read: Callable[[], Any]
    kind: Hashable = None
    nbytes: int = 0  # about those that it will hold


def _read_all(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.read(), tree)


class _Reader:
    """Hands each tensor out once. Any that is left belongs to a model that this one is not."""

    def __init__(self, found: Checkpoint, rounds: bool, dtype: np.dtype) -> None:
        self.found, self.config, self.rounds, self.dtype = found, found.config, rounds, dtype
        self.modules = tensors.modules(tensors.files(found.folder))
        self.prefix = ""
        layers = len(self.config.windows)
        numbers = {x: int(n[1]) for x in self.modules if (n := re.match(r"model.layers.(\d+)", x))}
        if (count := max(numbers.values(), default=0) + 1) > layers + found.spare_layers:
            raise ModelError(
                f"the weights have {count} layers and config.json has {layers}: {FETCH_AGAIN}"
            )
        self.modules = {
            name: {part: x for part, x in module.items() if not _NOT_NEEDED.fullmatch(x.name)}
            for name, module in self.modules.items()
            if numbers.get(name, 0) < layers
        }

    def require_all_taken(self) -> None:
        for tensor in (x for module in self.modules.values() for x in module.values()):
            raise ModelError(f"{tensor.path} has {tensor.name}, which the model has no use for")

    def ends(self) -> tuple[Any, Any, Any]:
        """The embedding, the last norm and the head. A stored head counts, tied or not."""
        hidden, vocabulary = self.config.hidden_size, self.config.vocabulary
        is_one = self.config.tied and not (_EMBEDDING in self.modules and _HEAD in self.modules)
        if is_one:
            module = self.modules.pop(_HEAD, None) or self.modules.get(_EMBEDDING, {})
            self.modules |= {_EMBEDDING: dict(module), _HEAD: dict(module)}
        elif _HEAD not in self.modules:
            raise self._absent(_HEAD, ", or set tie_word_embeddings if the embedding is the head")
        table = self._tensor(_EMBEDDING, "weight").require_floats(vocabulary, hidden)
        embedding = _Unread(lambda: self._narrowed(table.read()), nbytes=table.nbytes)

        def rounded(head: Any) -> Any:
            """Padded, so that each row of the matrix starts on a cache line."""
            is_float = isinstance(head, np.ndarray)
            padding = (0, 0), (0, 0), (0, -vocabulary % 64)
            return matrices.in_int8(np.pad(head, padding) if is_float else head)

        head = self._projection(hidden, {_HEAD: vocabulary}, rounding=rounded)
        norm = self._vector("model.norm", hidden)
        return None if is_one and not self.rounds else embedding, norm, head

    def layer(self, number: int) -> Layer:
        self.prefix, config = f"model.layers.{number}.", self.config
        hidden, is_dense = config.hidden_size, number in config.dense_layers
        parts = self._latent_attention() if config.latent else self._attention()
        if not is_dense:
            parts |= self._router() | {"experts": self._experts()}
        at, size = (
            ("mlp", config.dense_size) if is_dense else ("mlp.shared_experts", config.shared_size)
        )
        if size:
            parts["shared"] = (
                self._projection(hidden, {f"{at}.gate_proj": size, f"{at}.up_proj": size}),
                self._projection(size, {f"{at}.down_proj": hidden}),
            )
        parts["attention_norm"] = self._vector("input_layernorm", hidden)
        parts["mlp_norm"] = self._vector("post_attention_layernorm", hidden)
        return Layer(config.windows[number], **parts)

    def _attention(self) -> dict[str, Any]:
        config, hidden, bias = self.config, self.config.hidden_size, self.config.attention_bias
        queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
        widths = {f"self_attn.{x}_proj": queries if x == "q" else keys for x in "qkv"}
        parts: dict[str, Any] = {
            "qkv": self._projection(hidden, widths, biased=widths if bias else ()),
            "out": self._out(queries),
        }
        if config.qk_norm:
            sizes = (queries, keys) if config.qk_norm == "all heads" else (config.head_size,) * 2
            parts["query_norm"] = self._vector("self_attn.q_norm", sizes[0])
            parts["key_norm"] = self._vector("self_attn.k_norm", sizes[1])
        if config.sinks:
            parts["sinks"] = self._vector("self_attn", config.heads, "sinks")
        return parts

    def _latent_attention(self) -> dict[str, Any]:
        config, latent = self.config, self.config.latent
        assert latent is not None
        queries = config.heads * config.head_size
        expanded = config.heads * (config.head_size - latent.rotated_size + latent.value_size)
        query = "self_attn.q_a_proj" if latent.query_rank else "self_attn.q_proj"
        widths = {query: latent.query_rank or queries}
        widths["self_attn.kv_a_proj_with_mqa"] = latent.rank + latent.rotated_size
        biased = [x for x in widths if config.attention_bias and x != "self_attn.q_proj"]
        up: Any = self._projection(latent.rank, {"self_attn.kv_b_proj": expanded})
        whole = up.matrices
        by_head: Any = _Unread(
            lambda: (matrices.by_head(whole.read()[0], config.heads),), whole.kind, whole.nbytes
        )
        parts: dict[str, Any] = {
            "qkv": self._projection(config.hidden_size, widths, biased=biased),
            "key_norm": self._vector("self_attn.kv_a_layernorm", latent.rank),
            "latent_up": Projection(by_head, up.widths),
            "out": self._out(config.heads * latent.value_size),
        }
        if latent.query_rank:
            parts["query_norm"] = self._vector("self_attn.q_a_layernorm", latent.query_rank)
            parts["query_up"] = self._projection(latent.query_rank, {"self_attn.q_b_proj": queries})
        return parts

    def _out(self, k: int) -> Projection:
        widths = {"self_attn.o_proj": self.config.hidden_size}
        return self._projection(k, widths, biased=widths if self.config.attention_bias else ())

    def _router(self) -> dict[str, Any]:
        config, names = self.config, self.found.family.router
        self.modules[self.prefix + names[0]] = self.modules.pop(self.prefix + self._found(names))
        parts: dict[str, Any] = {}
        if config.router.scoring == "sigmoid":
            parts["choice_bias"] = self._vector(names[0], config.experts, "e_score_correction_bias")
        biased = names if config.expert_bias else ()
        widths = {names[0]: config.experts}
        return parts | {"router": self._projection(config.hidden_size, widths, biased, None)}

    def _experts(self) -> Experts:
        config, family = self.config, self.found.family
        hidden, inner, count = config.hidden_size, config.expert_size, config.experts
        biases: dict[str, Any] = {}

        def fused(names: Sequence[str], k: int, n: int, bias: str) -> list[list[Module]]:
            name = self._found(names)
            if config.expert_bias:
                biases[bias] = self._vector(name, (count, n), "bias")
            module = self._module(name, (count, k, n) if family.inputs_first else (count, n, k))
            for tensor in module.values():
                if tensor.shape[:1] != (count,):
                    raise ModelError(f"{tensor.name} is {tensor.shape}, not {count} experts' own")
            return [[{part: x.at(i) for part, x in module.items()}] for i in range(count)]

        def apart(names: Sequence[str], k: int, n: int) -> list[list[Module]]:
            return [[self._module(x.format(i), (n, k)) for x in names] for i in range(count)]

        def unread(experts: list[list[Module]], k: int, n: int) -> _Unread:
            own = self._matrices(k, matrices.in_int4, family.inputs_first)

            def expert(number: int) -> Any:
                parts = own(experts[number], [n // len(experts[0])] * len(experts[0]))
                return jax.tree.map(lambda x: np.asarray(x)[0], parts)

            read = functools.partial(stacks.stacked, expert, range(count), f"{self.prefix} experts")
            return _Unread(read, _kind(experts[0]), count * self._bytes(experts[0], 0.5))

        if family.each_expert and self.prefix + family.each_expert[0].format(0) in self.modules:
            up = apart(family.each_expert[:2], hidden, inner)
            down = apart(family.each_expert[2:], inner, hidden)
        else:
            up = fused(family.up, hidden, 2 * inner, "up_bias")
            down = fused(family.down, inner, hidden, "down_bias")
        ups: Any = unread(up, hidden, 2 * inner)
        downs = unread(down, inner, hidden)
        only = _Unread(lambda: downs.read()[0], downs.kind, downs.nbytes)
        return Experts(ups, only, (family.up[0], family.down[0]), **biases)

    def _projection(
        self, k: int, widths: dict[str, int], biased: Any = (), rounding: Any = matrices.in_int8
    ) -> Projection:
        biases = {x: self._vector(x, n, "bias") for x, n in widths.items() if x in biased}
        modules = [self._module(name, (n, k)) for name, n in widths.items()]

        def read_bias() -> np.ndarray:
            parts = (
                biases[x].read() if x in biases else np.zeros(n, "f4") for x, n in widths.items()
            )
            return np.concatenate(list(parts))

        read = functools.partial(self._matrices(k, rounding), modules, list(widths.values()))
        unread: Any = _Unread(read, _kind(modules), self._bytes(modules, 1))
        bias: Any = _Unread(read_bias) if biases else None
        return Projection(unread, tuple(widths.items()), bias)

    def _matrices(self, k: int, rounding: Any, inputs_first: bool = False) -> Callable[..., Any]:
        """What reads some modules, given their widths, and joins them."""
        finish = rounding if self.rounds and rounding else self._narrowed

        def read(modules: Sequence[Module], widths: Sequence[int]) -> tuple[Any, ...]:
            pairs = zip(modules, widths, strict=True)
            parts = [
                matrices.read(x, k, n, self.found.quantization, inputs_first) for x, n in pairs
            ]
            return tuple(map(finish, matrices.joined(parts)))

        return read

    def _narrowed(self, matrix: Any) -> Any:
        """Floats keep their stored type, which matmuls widen exactly, unless it is the wider."""
        is_wider = isinstance(matrix, np.ndarray) and matrix.itemsize > self.dtype.itemsize
        return matrix.astype(self.dtype) if is_wider else matrix

    def _bytes(self, modules: Sequence[Module], a_rounded_weight: float) -> int:
        return sum(
            int(np.prod(x.shape) * a_rounded_weight)
            if self.rounds and matrices.is_plain(module)
            else x.nbytes
            for module in modules
            for x in module.values()
        )

    def _vector(self, name: str, shape: Any, part: str = "weight") -> _Unread:
        tensor = self._tensor(name, part).require_floats(*np.atleast_1d(shape).tolist())
        return _Unread(lambda: tensor.read().astype(np.float32))

    def _tensor(self, name: str, part: str) -> Stored:
        if part not in self.modules.get(self.prefix + name, {}):
            raise self._absent(f"{name}.{part}")
        return self.modules[self.prefix + name].pop(part)

    def _module(self, name: str, shape: tuple[int, ...]) -> Module:
        """Its tensors. `shape` is that of its matrix if that is in floats."""
        module = self.modules.get(self.prefix + name)
        if module and self.found.quantization is not None and not matrices.is_plain(module):
            return self.modules.pop(self.prefix + name)
        return {"weight": self._tensor(name, "weight").require_floats(*shape)}

    def _found(self, names: Sequence[str]) -> str:
        for name in reversed(names):
            if self.prefix + name in self.modules:
                return name
        raise self._absent(names[-1])

    def _absent(self, name: str, advice: str = "") -> ModelError:
        return ModelError(
            f"no safetensors file in {self.found.folder} has {self.prefix}{name}: "
            f"fetch them all again{advice}"
        )


def _kind(modules: Sequence[Module]) -> Hashable:
    return tuple(tuple((x, *module[x][2:4]) for x in sorted(module)) for module in modules)
