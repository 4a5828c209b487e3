"""Rotary position embeddings, plain or stretched by YaRN."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.models.model import Rotary
from jaxaclnn.models.settings import Settings

_LARGEST_HEAD = 2**16  # so that a damaged file cannot ask for a huge array


def parameters(settings: Settings) -> Settings:
    """The older `rope_scaling` takes the place of all of `rope_parameters`, its theta too."""
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    settings.require(isinstance(given := settings.get(name) or {}, dict), name)
    entries = {x: settings.get(x) for x in ("rope_theta", "partial_rotary_factor")}
    entries["rope_type"] = given.get("type", "default")
    entries["original_max_position_embeddings"] = settings.get("max_position_embeddings")
    entries |= given
    if trained := settings.get("original_max_position_embeddings"):
        entries["original_max_position_embeddings"] = trained
    rope = Settings(settings.path, entries)
    for kind in ("full_attention", "sliding_attention"):  # parameters by the kind of layer
        rope.only(kind, None)
    rope.only("rope_type", "default", "yarn")
    rope.only("partial_rotary_factor", None, 1)
    return rope


def read(settings: Settings, size: int) -> Rotary:
    """For `size` features. The arithmetic is in float32, as it was when the model was trained."""
    rope = parameters(settings)
    rope.require(size <= _LARGEST_HEAD, "head size")
    theta, pairs = rope.number("rope_theta"), np.arange(size // 2, dtype=np.float32)
    frequencies = 1 / np.float32(theta) ** (2 * pairs / size)
    if rope.get("rope_type") == "default":
        return Rotary(tuple(frequencies.tolist()))
    rope.require(theta > 1, "rope_theta")
    trained = rope.size("original_max_position_embeddings")

    def pair_that_turns(name: str, times: float) -> float:
        """So many times within the context that the model was trained on."""
        times = rope.number(name) if rope.get(name) else times
        return size / 2 * math.log(trained / (2 * math.pi * times), theta)

    fast, slow = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.entries.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, size - 1)
    stretched = np.clip((pairs - fast) / (slow - fast or 0.001), 0, 1)
    frequencies *= 1 - stretched + stretched / _stretch(settings)
    scale = _gain(settings, 1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = _gain(settings, rope.number("mscale")) / gain_of_all_features(settings)
    return Rotary(tuple(frequencies.tolist()), rope.number_or("attention_factor", scale))


def gain_of_all_features(settings: Settings) -> float:
    """What DeepSeek's YaRN multiplies whole queries and keys by."""
    rope = parameters(settings)
    has_one = rope.get("rope_type") == "yarn" and rope.get("mscale_all_dim")
    return _gain(settings, rope.number("mscale_all_dim")) if has_one else 1.0


def _stretch(settings: Settings) -> float:
    rope, context = parameters(settings), settings.size("max_position_embeddings")
    return rope.number_or("factor", context / rope.size("original_max_position_embeddings"))


def _gain(settings: Settings, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(_stretch(settings), 1))


def turns(rotary: Rotary, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The cosines and sines, [T, 1, pairs], which serve every layer."""
    frequencies = jnp.asarray(rotary.frequencies, jnp.float32)
    angles = jnp.outer(positions.astype(jnp.float32), frequencies)[:, None]
    return jnp.cos(angles) * rotary.scale, jnp.sin(angles) * rotary.scale


def rotated(x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool) -> jax.Array:
    """[T, heads, size], with the pairs' first features in the first half."""
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
