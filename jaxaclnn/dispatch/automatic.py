"""Lets XLA's partitioner split a function on a mesh with automatic axes.

No array's sharding is known there until the program is compiled, so each device's share of the
work is traced only then.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning

from jaxaclnn.dispatch import chips
from jaxaclnn.dispatch.layouts import Layout
from jaxaclnn.dispatch.trials import hosts

PLATFORMS = frozenset({"cpu", "cuda"})  # libtpu cannot compile such a call without a device


def partitioned(layout: Layout, whole: Any, *arrays: Any) -> Any:
    """Runs the jaxpr `whole`, which the partitioner replaces by `layout`'s work on each device."""
    count, operands = len(arrays), (*arrays, *whole.consts)  # the call may close over nothing
    layout = dataclasses.replace(layout, inputs=[*layout.inputs, *[""] * len(whole.consts)])
    chip = chips.traced_for(arrays)

    def partition(mesh: Any, shapes: Any, result_shapes: Any) -> Any:
        shard = layout.shard(mesh, [_spec_of(x, mesh) for x in (*shapes, *result_shapes)])
        inputs, results = (
            tuple(jax.NamedSharding(mesh, spec) for spec in specs)
            for specs in layout.specs(shard, shapes)
        )

        def on_shard(*own: Any) -> Any:
            with chips.assumed(chip), hosts.assumed(hosts.processes_of(mesh)):
                return tuple(layout.run(shard, *own[:count]))

        return mesh, on_shard, results, inputs

    @custom_partitioning
    def call(*operands: Any) -> Any:
        return tuple(jax.core.eval_jaxpr(whole.jaxpr, operands[count:], *operands[:count]))

    rule, sizes = _sharding_rule(layout, operands)
    call.def_partition(partition, sharding_rule=rule, decode_shardings=False, **sizes)
    return list(call(*operands))


def _spec_of(array: Any, mesh: Any) -> list[tuple[Any, ...]]:
    """The mesh axes of each of the array's axes; none where XLA uses only a part of one.

    JAX's own decoding raises on those, and they are common with few key heads.
    """
    if array.sharding is None or not array.shape:
        return []
    slices = array.sharding.devices_indices_map((mesh.size,) * len(array.shape))
    spec = []
    for axis in range(len(array.shape)):
        starts = [slices[device][axis].start or 0 for device in mesh.devices.flat]
        block = np.unique(starts, return_inverse=True)[1].reshape(mesh.devices.shape)
        steps = [np.diff(block, axis=i).max(initial=0) for i in range(block.ndim)]
        order = sorted(np.flatnonzero(steps), key=lambda i: -steps[i])
        places = np.indices(block.shape)[order]
        fits = order and (np.ravel_multi_index(places, np.take(block.shape, order)) == block).all()
        spec.append(tuple(mesh.axis_names[i] for i in order) if fits else ())
    return spec


def _sharding_rule(layout: Layout, arrays: Sequence[Any]) -> tuple[str, dict[str, Any]]:
    """In Shardy's notation, where axes that share a factor must have the same size.

    So an axis is written as the factor common to its whole dimension, times the rest.
    """
    shapes = [*zip(layout.inputs, (x.shape for x in arrays), strict=True), *layout.results]
    axes = [
        list(zip(own.split() + ["."] * len(shape), shape, strict=False)) for own, shape in shapes
    ]
    sizes, alone = {}, set()

    @functools.cache
    def common(dimension: str) -> int:
        own = (size for array in axes for name, size in array if name == dimension and size > 1)
        return math.gcd(layout.units.get(dimension, 1), *own)

    def factors(place: str, dimension: str, size: int) -> str:
        if 1 in (size, common(dimension)):
            return f"whole{place}"
        if size == common(dimension):
            alone.add(dimension)
            return dimension
        rest = size // common(dimension)
        sizes.update({dimension: common(dimension), f"{dimension}_times{rest}": rest})
        return f"({dimension} {dimension}_times{rest})"

    words = [
        " ".join(factors(f"{i}_{j}", *axis) for j, axis in enumerate(array))
        for i, array in enumerate(axes)
    ]
    rule = f"{', '.join(words[: len(arrays)])} -> {', '.join(words[len(arrays) :])}"
    return rule, {name: size for name, size in sizes.items() if name not in alone}
