"""The dimensions along which a function can be split over devices, and their mesh axes.

A *dimension* is a name, such as "heads", that axes of several arrays share. Each array lists its
own in a string: ". heads" splits axis 1 alone. A result that lacks a split dimension is a partial
sum, which the devices add up.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import P, lax

from jaxaclnn.core import sharding
from jaxaclnn.errors import invalid, require

Split: TypeAlias = Mapping[str, str | Sequence[str] | None]
NamedAxes: TypeAlias = tuple[tuple[str, tuple[Any, ...]], ...]  # a checked `Split`, hashable


@dataclass(frozen=True)
class Shard:
    """The mesh axes that split each dimension. Those that are absent are whole."""

    axes: Mapping[str, tuple[Any, ...]]
    mesh: Any

    def count(self, dimension: str) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes.get(dimension, ()))

    def index(self, dimension: str) -> jax.Array:
        """Which part of `dimension` this device has."""
        return lax.axis_index(self.axes[dimension]) if dimension in self.axes else jnp.int32(0)

    def spec(self, dimensions: str, shape: Sequence[int]) -> P:
        """An axis that the devices do not divide, such as one that broadcasts, stays whole."""
        pairs = zip(dimensions.split(), shape, strict=False)
        return P(
            *(None if size % self.count(name) else self.axes.get(name) for name, size in pairs)
        )


@dataclass(frozen=True, eq=False)
class Layout:
    """A function on a flat list of arrays, and their dimensions.

    Attributes:
        function: takes a `Shard` and that device's arrays, and gives a list.
        names: of the arrays, for `explain`.
        results: each result's dimensions and whole shape.
        units: into how many pieces each dimension can be cut. Earlier ones get a mesh axis first.
        named: the caller's `split=`, which stands in for the arrays' shardings.
    """

    function: Callable[..., Sequence[jax.Array]]
    names: Sequence[str]
    inputs: Sequence[str]
    results: Sequence[tuple[str, tuple[int, ...]]]
    units: Mapping[str, int]
    named: NamedAxes | None = None

    def shard(self, mesh: Any, specs: Sequence[Sequence[Any]]) -> Shard:
        """Each dimension gets the first axes that are free and divide it.

        `specs` are those of the inputs, and then perhaps those of the results.
        """
        chosen = dict(self.named or ())
        every = [*self.inputs, *(dimensions for dimensions, _ in self.results)]
        for dimension, units in self.units.items():
            if dimension in chosen:
                continue
            taken = {axis for axes in chosen.values() for axis in axes}
            offers = (
                sharding.axes_in(entry)
                for dimensions, spec in zip(every, specs, strict=False)
                for name, entry in zip(dimensions.split(), spec, strict=False)
                if name == dimension and entry
            )
            for axes in offers:
                if taken.isdisjoint(axes) and units % math.prod(mesh.shape[x] for x in axes) == 0:
                    chosen[dimension] = axes
                    break
        return Shard({name: axes for name, axes in chosen.items() if axes}, mesh)

    def specs(self, shard: Shard, arrays: Sequence[Any]) -> tuple[list[P], list[P]]:
        """Those of the inputs and those of the results."""
        inputs = [shard.spec(own, x.shape) for own, x in zip(self.inputs, arrays, strict=True)]
        return inputs, [shard.spec(*result) for result in self.results]

    def run(self, shard: Shard, *arrays: Any) -> list[jax.Array]:
        """One device's work, and the sums over devices."""
        totals = []
        for x, result in zip(self.function(shard, *arrays), self.results, strict=True):
            own = {axis for entry in shard.spec(*result) for axis in sharding.axes_in(entry)}
            others = tuple(axis for axes in shard.axes.values() for axis in axes if axis not in own)
            totals.append(lax.psum(x, others) if others else x)
        return totals

    def vmapped(self, batched: Sequence[bool], examples: int) -> "Layout":
        """With one more dimension, in front of the results and the `batched` inputs."""
        name = f"examples{len(self.units)}"

        def function(shard: Shard, *arrays: Any) -> Any:
            axes = tuple(0 if own else None for own in batched)
            return jax.vmap(lambda *example: self.function(shard, *example), axes)(*arrays)

        pairs = zip(self.inputs, batched, strict=True)
        return dataclasses.replace(
            self,
            function=function,
            inputs=[f"{name} {dimensions}" if own else dimensions for dimensions, own in pairs],
            results=[(f"{name} {own}", (examples, *shape)) for own, shape in self.results],
            units={name: examples, **self.units},
        )


def checked_split(split: Any, arrays: Any, **units: int) -> NamedAxes | None:
    """Checks a `split=` against the mesh, and the `units` of the dimensions that it may name."""
    if split is None:
        return None
    expected = f"a dict from some of {', '.join(map(repr, units))} to mesh axes"
    require(isinstance(split, Mapping) and set(split) <= set(units), "split", repr(split), expected)
    mesh = sharding.mesh_of(arrays)
    free = [*mesh.explicit_axes, *mesh.auto_axes]
    named = {name: sharding.axes_in(split.get(name)) for name in units}
    for name, axes in named.items():
        if any(axis not in free for axis in axes) or len(set(axes)) < len(axes):
            there = f"which has {free}" if free else "but there is none; call jax.set_mesh"
            raise invalid("split", f"{name}: {split[name]!r}", f"axes of the mesh, {there}")
        parts = sharding.shards(arrays, axes)
        got = f"{parts} devices for {name}"
        require(units[name] % parts == 0, "split", got, f"a divisor of {units[name]}")
    return tuple(named.items())


def require_distinct(named: NamedAxes | None) -> NamedAxes | None:
    """Returns `named`, in which no mesh axis may split two dimensions."""
    axes = [axis for _, own in named or () for axis in own]
    require(len(set(axes)) == len(axes), "split", dict(named or ()), "each mesh axis at most once")
    return named
