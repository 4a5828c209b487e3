"""The GPU kernel's loads and products by `cp.async` and `mma`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.attention.ampere.tiles import AmpereAttentionTiles
from jaxaclnn.attention.gpu import blocks
from jaxaclnn.attention.paged.kernels import gpu as kernel
from jaxaclnn.attention.paged.kernels.limits import GPU_ROWS, strip_width
from jaxaclnn.attention.paged.problem import Paging
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.core.transforms import STATIC
from jaxaclnn.pallas import gpu, mma
from jaxaclnn.pallas.copies import Copies, Copy, Gather
from jaxaclnn.pallas.inline import Window

_POOLS = "key", "value"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Memory:
    """Matrices are [rows, heads * width] here, and FP8 is held as bytes."""

    copies: Copies
    interpret: bool = field(metadata=STATIC)

    @property
    def query(self) -> Any:
        return self.copies.buffers["query"].at[0]

    @property
    def stages(self) -> list[Any]:
        return [self.copies.buffers[name] for name in _POOLS]

    def begin(self) -> None:
        self.copies.begin()

    def load_query(self, query: Any, head: jax.Array, rows: Any) -> None:
        window = Window(query.at[head], rows.start, 0, rows.size)
        self.copies.advance(lambda copy: copy("query", 0, window), pending=self.stages[0].shape[0])

    def await_query(self) -> None:
        self.copies.wait()

    def fetch(
        self, slot: Any, wanted: Any, pools: Sequence[Any], head: Any, runs: kernel.Runs
    ) -> None:
        """First it waits for the oldest step on its way, which is the next to be used."""

        def start(copy: Copy) -> None:
            firsts = {n: jnp.where(used, row - n, -(2**30)) for n, (row, used) in runs().items()}

            def rows(row: jax.Array) -> jax.Array:
                found = row + firsts[0]
                for offset in [*firsts][1:]:
                    found = jnp.where(row >= offset, row + firsts[offset], found)
                return found

            for name, pool, (_, keys, width) in zip(_POOLS, pools, shapes, strict=True):
                copy(name, slot, Gather(Window(pool, 0, head * width, keys), rows))

        shapes = [x.shape for x in self.stages]
        self.copies.advance(
            lambda copy: pl.when(wanted)(lambda: start(copy)), pending=shapes[0][0] - 2
        )

    def await_step(self, slot: jax.Array) -> None:
        pass

    def read(self, strip: Any) -> jax.Array:
        return plgpu.load(strip, layout=gpu.layout_in_runs(strip.shape[1], 8))

    def widen(self, narrow: Any, wide: Any, dtype: Any) -> None:
        width = strip_width(*self.stages)
        codes = plgpu.load(narrow, layout=gpu.layout_in_runs(width, 8), optimized=False)
        wide[...] = widened(codes, dtype, wide.dtype)

    def publish(self) -> None:
        pass

    def dots(self, keys: Any) -> jax.Array:
        zeros, widest = blocks.zeros(GPU_ROWS, keys.shape[0]), self.copies.swizzle_of("query")
        return mma.add_dots(zeros, self.query, keys, widest, self.interpret)

    def add_product(self, total: jax.Array, weights: jax.Array, values: Any) -> jax.Array:
        return mma.add_weighted_rows(total, weights, values, self.interpret)

    def finish(self) -> None:
        self.copies.wait()


def widened(codes: jax.Array, narrow: Any, wide: Any) -> jax.Array:
    """FP8 `codes`, as int8, in a 16-bit float type. An A100 has no instruction for that."""
    bits = codes.astype(jnp.int16)
    if narrow == jnp.float8_e5m2:
        halves = lax.bitcast_convert_type(bits << 8, jnp.float16)
    else:  # the sign was extended into the exponent's top bit; the code for 480 is NaN
        halves = lax.bitcast_convert_type(bits << 7 & ~0x4000, jnp.float16) * 256
        halves += halves * 140 * 0  # only that overflows
    return halves if wide == jnp.float16 else halves.astype(jnp.float32).astype(wide)


def forward(
    problem: Problem, operands: Operands, paging: Paging, tiles: AmpereAttentionTiles
) -> Result:
    query, keys, stages = operands.query, tiles.forward[1], tiles.stages
    held = query.dtype if operands.key.dtype == query.dtype else jnp.int8
    shapes = {
        "query": jax.ShapeDtypeStruct((1, GPU_ROWS, query.shape[2]), query.dtype),
        "key": jax.ShapeDtypeStruct((stages, keys, query.shape[2]), held),
        "value": jax.ShapeDtypeStruct((stages, keys, operands.value.shape[2]), held),
    }
    widest = dict.fromkeys(shapes, 2 * strip_width(*operands[1:3]))
    memory = _Memory(Copies.scratch(shapes, tiles.interpret, widest), tiles.interpret)
    name = "ampere_paged_attention"
    family = kernel.Family(name, keys, stages, memory, lambda pool: pool.reshape(len(pool), -1))
    return kernel.forward(family, problem, operands, paging, tiles)
