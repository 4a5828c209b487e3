"""What the kernels have in common: a block of one warpgroup takes one tile, in steps along k."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.moe.gpu.place import Place, Strips
from jaxaclnn.moe.gpu.products import Product
from jaxaclnn.moe.gpu.schedule import Schedule, Tile, tiles_of
from jaxaclnn.pallas import gpu, mma
from jaxaclnn.pallas.copies import Copies, Copy
from jaxaclnn.pallas.inline import Window


class Stream(NamedTuple):
    """Steps whose operands arrive in a ring of stages."""

    copies: Copies
    stages: int
    fill: Callable[
        [Any, Any, Copy], None
    ]  # takes a step and its slot; past the end it reads nothing

    def begin(self) -> None:
        self.copies.begin(*(functools.partial(self.fill, n, n) for n in range(self.stages - 1)))

    def open(self, step: jax.Array) -> jax.Array:
        """Waits for the step, refills the last one's slot, and gives this one's."""
        ahead = step + self.stages - 1
        refill = functools.partial(self.fill, ahead, self.slot_of(ahead))
        self.copies.advance(refill, pending=self.stages - 2)
        return self.slot_of(step)

    def slot_of(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, jnp.int32(self.stages))

    def fold(self, steps: Any, body: Callable[[jax.Array, Any], Any], carry: Any) -> Any:
        """All the steps of a block. `body` takes the slot."""
        self.begin()
        carry = lax.fori_loop(0, steps, lambda step, carry: body(self.open(step), carry), carry)
        self.copies.wait()  # a block must not end while a copy into its memory is on its way
        return carry


def launch(
    name: str,
    compute: Callable[[Any, Tile, Any, Copies], None],
    buffers: Mapping[str, jax.ShapeDtypeStruct],
    widest: Mapping[str, int],
    call: Product,
    out: jax.ShapeDtypeStruct,
    clears: bool,
) -> jax.Array:
    """A block for each tile that there could be. `compute` gets the operands and the results."""
    rows, width = call.geometry.tile_rows, call.geometry.tile_columns

    def kernel(schedule: Schedule, operands: Any, out: Any, copies: Copies) -> None:
        number, (count, tile) = lax.axis_index("tile"), tiles_of(schedule, out.shape[1], width)
        pl.when(number < count)(lambda: compute(operands, tile(number), out, copies))
        if not clears:
            return
        # There are enough blocks to cover all rows, and so also those that have no expert.
        columns = pl.cdiv(out.shape[1], width)
        top = schedule.offsets[schedule.offsets.shape[0] - 1] + lax.div(number, columns) * rows
        left, stop = lax.rem(number, columns) * width, jnp.minimum(top + rows, out.shape[0])

        @pl.loop(top, stop, step=8)
        def _(row: jax.Array) -> None:
            window = Window(out, row, left, stop - row, out.shape[1] - left)
            layout = gpu.layout_in_runs(64, 4)
            zeros = plgpu.layout_cast(jnp.zeros((8, width), out.dtype), layout)
            mma.store(window, zeros, layout, call.interpret)

    return gpu.launch(
        kernel,
        [call.schedule, call.operands],
        name=f"ampere_{name}",
        out_shape=out,
        grid={"tile": call.most_tiles(out.shape[1])},
        scratch_shapes=[Copies.scratch(buffers, call.interpret, widest)],
        interpret=call.interpret,
        reduction_scratch_bytes=0,
    )


def store_strips(place: Place, strips: Strips, out: Any) -> None:
    """Those of their rows that are the expert's own."""
    for number, strip in enumerate(strips):
        top, left = place.rows(number).start, place.out_columns.start
        window = Window(out, top, left, place.tile.stop - top)
        mma.store(window, strip, place.layout, place.geometry.tiles.interpret)
