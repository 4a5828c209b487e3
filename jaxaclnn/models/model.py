"""A model as data: its static configuration, and a pytree of weights."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxaclnn.core.transforms import STATIC


class Rotary(NamedTuple):
    frequencies: tuple[float, ...]  # one for each pair of features
    scale: float = 1.0
    interleaved: bool = False  # a pair is two neighbours, and not half a head apart


class Router(NamedTuple):
    """The options of `choose_experts`."""

    k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


class Latent(NamedTuple):
    """DeepSeek's attention, whose heads expand one short vector a token into keys and values."""

    rank: int
    query_rank: int  # 0 if the queries have no such bottleneck
    rotated_size: int  # the last features of each query and key
    value_size: int


@dataclass(frozen=True)
class Config:
    """What a family makes of `config.json`."""

    vocabulary: int
    context: int  # the most tokens in a sequence
    hidden_size: int
    windows: tuple[int, ...]  # for each layer, the keys that a token sees; 0 for all
    heads: int
    key_heads: int
    head_size: int
    attention_scale: float
    rotary: Rotary
    experts: int
    expert_size: int
    router: Router
    norm_epsilon: float = 1e-6
    tied: bool = False  # the output head is the embedding too
    attention_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    qkv_limit: float | None = None
    sinks: bool = False
    latent: Latent | None = None
    dense_layers: frozenset[int] = frozenset()  # those without routed experts
    dense_size: int = 0
    shared_size: int = 0
    expert_bias: bool = False  # and the router has one too
    clamped_swiglu: tuple[float, float] | None = None  # gpt-oss's alpha and limit
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
    end_tokens: frozenset[int] = frozenset()
    generation_refusal: str | None = None  # why `generate` cannot follow the checkpoint's rules


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Projection:
    """Linear modules that share their input, side by side."""

    matrices: tuple[Any, ...]  # [1, k, n]: one, unless the modules' formats do not join
    widths: tuple[tuple[str, int], ...] = field(metadata=STATIC)  # by transformers' module name
    bias: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    ups: tuple[Any, ...]  # one [e, H, 2 * I], or the gate's and the other if they do not join
    down: Any
    names: tuple[str, str] = field(metadata=STATIC)  # transformers' for `ups` and `down`
    up_bias: jax.Array | None = None
    down_bias: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Layer:
    """One layer, or a stack of equal ones with one more leading axis on every array."""

    window: int = field(metadata=STATIC)
    attention_norm: jax.Array
    qkv: Projection  # in latent attention: the queries or their bottleneck, and the latent
    out: Projection
    mlp_norm: jax.Array
    query_norm: jax.Array | None = None
    key_norm: jax.Array | None = None
    query_up: Projection | None = None
    latent_up: Projection | None = None  # [heads, rank, key and value features]
    sinks: jax.Array | None = None
    router: Projection | None = None
    choice_bias: jax.Array | None = None
    experts: Experts | None = None
    shared: tuple[Projection, Projection] | None = None  # the shared experts, or a dense layer's


class Ranks(NamedTuple):
    """All the devices of a mesh. The first `attention` hold no experts; with None, all do."""

    mesh: jax.sharding.Mesh
    attention: int | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    """A decoder's weights, as a pytree; `config` says what they are.

    Layers run as `loops`, one after another. Each step of a loop takes the next layer from each
    of its stacks, so layers of two kinds that alternate are one loop of two stacks.
    """

    config: Config = field(metadata=STATIC)
    embedding: jax.Array | None  # [vocabulary, H]; None if the head's floats serve
    loops: tuple[tuple[Layer, ...], ...]
    norm: jax.Array
    head: Projection
    dtype: Any = field(default=jnp.float32, metadata=STATIC)  # of the activations
    quantize_activations: bool = field(default=False, metadata=STATIC)
    ranks: Ranks | None = field(default=None, metadata=STATIC)


def is_matrix(node: Any) -> bool:
    """For `is_leaf`: quantized weights are pytrees themselves."""
    return hasattr(node, "shape") or callable(node)


def layer_numbers(model: Model) -> list[list[range]]:
    """Those of each stack of each loop."""
    numbers, start = [], 0
    for stacks in model.loops:
        stop = start + len(stacks) * len(stacks[0].attention_norm)
        numbers.append([range(start + i, stop, len(stacks)) for i in range(len(stacks))])
        start = stop
    return numbers
