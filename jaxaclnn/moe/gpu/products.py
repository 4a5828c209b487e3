"""A grouped matmul that is laid out for its kernel, and the two ways to run it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxaclnn.core.numerics import ceil_div, even_size, round_up
from jaxaclnn.core.transforms import STATIC, vary, varying_axes
from jaxaclnn.moe.gpu import combine
from jaxaclnn.moe.gpu.combine import Terms
from jaxaclnn.moe.gpu.geometry import COMBINE_UNIT
from jaxaclnn.moe.gpu.schedule import Schedule

# Rows of so many bytes stay in the L2 cache, and make too few tiles to be cut up further.
SMALL_SCRATCH = 32 * 2**20
_MOST_PANELS = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Product:
    schedule: Schedule
    operands: Any
    geometry: Any = field(metadata=STATIC)
    # Takes this, the shape and type of the results, and whether to clear the unrouted rows.
    launch: Callable[..., jax.Array] = field(metadata=STATIC)
    shape: tuple[int, int] = field(metadata=STATIC)  # of the results, with their padding

    @property
    def interpret(self) -> bool:
        return self.geometry.tiles.interpret

    def in_stack(self, first_expert: jax.Array | None) -> "Product":
        """With the `Problem`'s field of that name."""
        if first_expert is None:
            return self
        return replace(self, schedule=self.schedule._replace(first_expert=first_expert[None]))

    def most_tiles(self, n: int) -> int:
        """For `n` columns."""
        return len(self.schedule.row_tiles) * ceil_div(n, self.geometry.tile_columns)

    def rows(self, dtype: DTypeLike = jnp.float32, *, clears: bool = True) -> jax.Array:
        """The results. Unless it `clears` them, the rows past the last group hold anything."""
        return self.launch(self, jax.ShapeDtypeStruct(self.shape, dtype), clears)

    def combined(self, terms: Terms, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Each token's sum. Columns go in panels, whose float32 rows take less room than it."""
        (m, n), tokens, width = self.shape, len(terms.counts), self.geometry.tile_columns
        fit = max(7 * tokens * n // 8, SMALL_SCRATCH // 4) // (m * width)
        count, n = ceil_div(n, width), round_up(n, COMBINE_UNIT)
        panel = width * even_size(count, max(fit, ceil_div(count, _MOST_PANELS)))
        if panel >= n:
            return combine.sum_rows(self._first_columns(n), terms, dtype, self.interpret)
        # Pallas refuses to update an array that varies over the axes of a `shard_map`.
        first, out = jnp.zeros(1, jnp.int32), lax.empty((tokens, n), dtype)
        for left in range(0, n, panel):
            first, out = _add_panel(self, terms, first, out, min(panel, n - left))
        return vary(out, varying_axes((self, terms)))

    def _first_columns(self, n: int) -> jax.Array:
        return self.launch(self, jax.ShapeDtypeStruct((self.shape[0], n), jnp.float32), False)


@functools.partial(jax.jit, static_argnums=4)  # so that equal panels are traced and lowered once
def _add_panel(product: Product, terms: Terms, first: jax.Array, out: jax.Array, n: int) -> Any:
    """Sums `n` columns from `first[0]` on into `out`, and gives the next `first` with it.

    That comes from the kernel, so XLA cannot start a panel while the last one's rows are in use.
    """
    panel = replace(product, schedule=product.schedule._replace(first_column=first))
    rows = panel._first_columns(n)

    def update(refs: tuple[Any, Any]) -> None:
        combine.sum_panel(rows, terms, first, *refs, product.interpret)

    return pl.run_state(update)((lax.empty((1,), jnp.int32), out))
