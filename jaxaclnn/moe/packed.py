"""The one description of quantized weights, which is all that a back end sees of any format."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp

from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.core.transforms import STATIC
from jaxaclnn.moe import e2m1, int4

Element: TypeAlias = Literal["int4", "int8", "e2m1", "e4m3"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Row t of expert e is `(elements * scale[e, g] + offset[e, g]) * factor[e, 0]`, g its group.

    Only integers have offsets, and their scales are float32. Only E2M1 has factors.
    """

    element: Element = field(metadata=STATIC)
    elements: jax.Array  # nibbles as int32 [e, k, ceil(n / 8)]; int8, or E4M3 as uint8, [e, k, n]
    scale: jax.Array  # [e, G, n], in its stored type
    offset: jax.Array | None = None  # float32 [e, G, n]
    factor: jax.Array | None = None  # float32 [e, 1, n]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.elements.shape[:-1], self.scale.shape[-1]

    @property
    def has_nibbles(self) -> bool:
        return self.element in ("int4", "e2m1")

    @property
    def has_integers(self) -> bool:
        return self.element in ("int4", "int8")

    @property
    def groups(self) -> int:
        return self.scale.shape[-2]

    @property
    def group_size(self) -> int:
        """The rows that share a scale. With float elements the last group may have fewer."""
        k, groups = max(self.shape[-2], 1), max(self.groups, 1)  # an empty matrix may have none
        return ceil_div(k, groups) if self.has_integers else power_of_two_group(k, groups)

    def decoded(self) -> jax.Array:
        """float32 [..., k, n], without the factors."""
        return decode(self.element, self.elements, self.scale, self.offset, self.group_size)


def power_of_two_group(k: int, groups: int) -> int:
    """At most one power of two cuts k into several `groups`, so no type has to store it."""
    return k if groups == 1 else 1 << (ceil_div(k, groups) - 1).bit_length()


def decode(
    element: Element, elements: jax.Array, scale: jax.Array, offset: jax.Array | None, size: int
) -> jax.Array:
    """Some rows in float32, given the scales of their groups of `size`, from the first's start."""

    def for_each_row(by_group: jax.Array) -> jax.Array:
        rows = elements.shape[-2]
        return jnp.repeat(by_group.astype(jnp.float32), min(size, rows), axis=-2)[..., :rows, :]

    if element in ("int4", "e2m1"):
        elements = int4.unpack(elements)[..., : scale.shape[-1]]
    elif element == "e4m3":
        elements = elements.view(jnp.float8_e4m3fn)
    values = e2m1.values(elements) if element == "e2m1" else elements.astype(jnp.float32)
    real = values * for_each_row(scale)
    return real if offset is None else real + for_each_row(offset)
