"""What the three kernels have in common: a block of one warpgroup does one job.

It keeps a tile of some matrices in shared memory, and has one buffer for each of the two that
stream past. While it multiplies by one of those the other arrives, as in FlashAttention 2.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.attention.ampere.tiles import WIDTH_MULTIPLE
from jaxaclnn.attention.gpu import blocks, jobs, share
from jaxaclnn.attention.gpu.jobs import SUSPECT, Arrays, Job, Side
from jaxaclnn.core.numerics import round_up
from jaxaclnn.pallas import gpu, mma
from jaxaclnn.pallas.copies import Copies, Copy
from jaxaclnn.pallas.inline import Window

_VECTORS = "vectors"  # they share a buffer, since each would be padded to 1 KiB


class Kernel(NamedTuple):
    name: str
    kept: Sequence[str]
    # The streamed matrices in the order of their use, each before the vectors that go with it.
    early: Sequence[str]
    late: Sequence[str]
    sizes: tuple[int, int]  # of the tile, and of a step
    compute: Callable[["Share"], None]


class Place(NamedTuple):
    """A step of one of the heads that a job streams."""

    head: Any
    step: Any
    masked: bool = False


@dataclass(frozen=True)
class Share(share.Share):
    """The whole job. Matrices are [T, heads * width] here."""

    kernel: Kernel
    widths: Arrays  # of a head, in global memory
    vectors: Sequence[str]  # that stream
    heads: tuple[Any, int]  # the first that streams, and how many
    copies: Copies
    interpret: bool

    def matrix(self, name: str) -> Any:
        return self.copies.buffers[name].at[0]

    def width(self, name: str) -> int:
        return round_up(self.widths[name], WIDTH_MULTIPLE)

    def vector(self, name: str) -> jax.Array:
        # Or the compiler would keep each thread's addresses in registers all through the loops.
        first = pl.multiple_of(lax.optimization_barrier(self.job.first), self.entries.size)
        return share.Share.vector(replace(self, entries=pl.ds(first, self.entries.size)), name)

    def lasting_vector(self, name: str) -> Callable[[], jax.Array]:
        """Read anew, for the registers' sake; but a step has to begin with the offset."""
        return super().lasting_vector(name) if name == "offset" else lambda: self.vector(name)

    def streamed_vector(self, name: str) -> jax.Array | None:
        if name not in self.vectors:
            return None
        words = blocks.column_vector(self.copies.buffers[_VECTORS].at[self.vectors.index(name)])
        values = lax.bitcast_convert_type(words, self.inputs[name].dtype)
        return blocks.along_columns(values, self.entries.size)

    def begin(self) -> None:
        """Brings in the kept matrices, and starts on the first step's early one."""

        def fill_kept(copy: Copy) -> None:
            for name in self.kernel.kept:
                copy(name, 0, self._window(name, self.job.head, self.job.first, True))

        first = Place(self.heads[0], 0)
        self.copies.begin(fill_kept, functools.partial(self._fill, self.kernel.early, first, True))
        self.copies.wait(pending=1)
        self._clean(self.kernel.kept, self.job.first)

    def fold(self, body: Callable[[Place, Any], Any], carry: Any) -> Any:
        job, (first, count) = self.job, self.heads

        def one_head(number: Any, carry: Any) -> Any:
            def step(masked: bool, step: jax.Array, carry: Any) -> Any:
                return body(Place(first + number, step, masked), carry)

            carry = lax.fori_loop(0, job.masked, functools.partial(step, True), carry)
            clear = gpu.loop_start(job.masked)
            return lax.fori_loop(clear, job.steps, functools.partial(step, False), carry)

        return one_head(0, carry) if count == 1 else lax.fori_loop(0, count, one_head, carry)

    def start_of(self, place: Place) -> jax.Array:
        return self.job.start_of(place.step, self.step)

    def await_early(self, place: Place) -> None:
        """The last step must be done with its late matrix."""
        self.copies.advance(functools.partial(self._fill, self.kernel.late, place, True))
        if place.masked:
            self._clean([self.kernel.early[0], self.kernel.late[0]], self.start_of(place))

    def await_late(self) -> None:
        self.copies.wait()

    def release_early(self, place: Place) -> None:
        """Awaits the late matrix, and starts on the next step's early one, if there is any."""
        (first, count), is_last = self.heads, place.step + 1 == self.job.steps
        wanted = ~is_last | (place.head + 1 < first + count)
        head = jnp.where(is_last & wanted, place.head + 1, place.head)
        following = Place(head, jnp.where(is_last, 0, place.step + 1))
        self.copies.advance(functools.partial(self._fill, self.kernel.early, following, wanted))

    def fence(self, held: Any = None) -> Any:
        """A loop that takes no step, across which `ptxas` moves nothing. `held` is ready by then.

        Left alone, it starts so much of the next product early that registers spill.
        """

        def never(_: Any, held: Any) -> Any:
            self.copies.wait()
            return jax.tree.map(lambda x: x + x, held)

        return held if self.interpret else lax.fori_loop(0, self.job.steps >> 30, never, held)

    def dots(self, total: jax.Array, kept: str, streamed: str) -> jax.Array:
        """`total + kept @ streamed.T`."""
        matrices = self.matrix(kept), self.matrix(streamed)
        # Tiles of 128 keep fewer fragments for each product, and need no fences.
        between = self.fence if self.entries.size == 64 else lambda: None
        return mma.add_dots(total, *matrices, self.copies.swizzle_of(kept), self.interpret, between)

    def add_product(self, total: jax.Array, block: jax.Array, streamed: str) -> jax.Array:
        """`total + block @ streamed`."""
        return mma.add_weighted_rows(total, block, self.matrix(streamed), self.interpret)

    def store_matrix(self, name: str, values: jax.Array) -> None:
        output, width, first = self.outputs[name], self.widths[name], self.job.first
        values = values[:, :width].astype(output.dtype)
        window = Window(output, first, self.job.head * width, output.shape[0] - first)
        mma.store(window, values, plgpu.Layout.WGMMA, self.interpret)

    def _fill(self, names: Sequence[str], place: Place, wanted: Any, copy: Copy) -> None:
        start = self.start_of(place)
        copy(names[0], 0, self._window(names[0], place.head, start, wanted))
        for name in (name for name in names[1:] if name in self.vectors):
            part = jobs.part_of_vector(self.inputs[name], place.head, pl.ds(start, self.step))
            copy(_VECTORS, self.vectors.index(name), part)

    def _window(self, name: str, head: Any, start: Any, wanted: Any) -> Window:
        matrix, width = self.inputs[name], self.widths[name]
        rows = jnp.where(wanted, matrix.shape[0] - start, 0)
        columns = None if width == self.width(name) else width
        return Window(matrix, start, head * width, rows, columns)

    def _clean(self, names: Sequence[str], start: jax.Array) -> None:
        """Suspect tiles get zeros for whatever is not finite, lest a hidden pair pass it on."""
        guarded = {name: self.matrix(name) for name in names if SUSPECT + name in self.inputs}
        if not guarded:
            return
        name, first = next(iter(guarded.items()))  # they are of one side, and share their flags

        @pl.when(jobs.is_suspect(self.inputs[SUSPECT + name], start, first.shape[0]))
        def _() -> None:
            self.copies.wait()
            for name, x in guarded.items():
                blocks.clean(x, self.copies.swizzle_of(name) // x.dtype.itemsize)


def run(kernel: Kernel, side: Side, inputs: Arrays, outputs: Arrays, interpret: bool) -> Arrays:
    """Arrays of the shapes in `outputs`."""
    (tile, step), arrays = kernel.sizes, {**outputs, **inputs}
    widths = {name: x.shape[2] for name, x in arrays.items() if x.ndim == 3}
    heads, streamed_heads = (inputs[x].shape[1] for x in (kernel.kept[0], kernel.early[0]))
    group, each = max(heads // streamed_heads, 1), max(streamed_heads // heads, 1)
    runs = jnp.stack(side.runs(tile, step), 1)
    vectors = [
        name for names in (kernel.early, kernel.late) for name in names[1:] if name in inputs
    ]

    def body(runs: Any, inputs: Arrays, outputs: Arrays, copies: Copies) -> None:
        # Neighbouring blocks stream the same entries, and find them in the L2 cache.
        number, count = lax.axis_index("job"), runs.shape[0]
        outer, place = lax.div(number, group * count), lax.rem(lax.div(number, group), count)
        if "query" in kernel.kept:  # under a causal mask the longest jobs then start first
            place = count - 1 - place
        head = outer * group + lax.rem(number, group)
        job = Job(head, place * tile, *(runs[place, field] for field in range(runs.shape[1])))
        entries, streamed = pl.ds(pl.multiple_of(job.first, tile), tile), (outer * each, each)
        own = kernel, widths, vectors, streamed, copies, interpret
        whole = Share(inputs, outputs, job, entries, step, *own)
        whole.begin()
        kernel.compute(whole)
        copies.wait()  # a block must not end while a copy into its memory is on its way

    def flat(x: Any) -> tuple[int, ...]:
        return (x.shape[0], x.shape[1] * x.shape[2]) if x.ndim == 3 else x.shape

    rows = dict.fromkeys(kernel.kept, tile) | dict.fromkeys([kernel.early[0], kernel.late[0]], step)
    buffers = {
        name: jax.ShapeDtypeStruct(
            (1, n, round_up(widths[name], WIDTH_MULTIPLE)), inputs[name].dtype
        )
        for name, n in rows.items()
    }
    if vectors:
        buffers[_VECTORS] = jax.ShapeDtypeStruct((len(vectors), step), jnp.int32)
    (results,) = gpu.launch(
        body,
        [runs, {name: x.reshape(flat(x)) for name, x in inputs.items()}],
        name=f"ampere_attention_{kernel.name}",
        out_shape=[{name: jax.ShapeDtypeStruct(flat(x), x.dtype) for name, x in outputs.items()}],
        grid={"job": heads * len(runs)},
        scratch_shapes=[Copies.scratch(buffers, interpret)],
        interpret=interpret,
        approx_math=True,
        reduction_scratch_bytes=0,  # a row's values never leave their warp
    )
    return {name: x.reshape(outputs[name].shape) for name, x in results.items()}
