"""Generation with continuous batching, chunked prefill and one pool of pages.

Each step packs a token from every sequence that is decoding, and fills its other rows with pieces
of prompts. A sequence that ends hands its slot and its pages to the next one. Only shapes are
compiled in, and there are two: wide while a prompt is being read, and otherwise a row a slot.
"""

import collections
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.demo import model
from jaxaclnn.demo.model import Cache, Config, Params, Step
from jaxaclnn.demo.ranks import Ranks

PAGE_SIZE, MOST_SLOTS, MOST_ROWS = 16, 8, 512


@dataclass
class Request:
    prompt: list[int]
    most_new: int
    choose: Callable[[np.ndarray], int]  # the next token, from its logits
    new: list[int] = field(default_factory=list)
    cached: int = 0  # tokens whose keys and values are in `pages`
    pages: list[int] = field(default_factory=list)
    done: bool = False

    @property
    def pages_needed(self) -> int:
        return -(-(len(self.prompt) + self.most_new) // PAGE_SIZE)


class Sizes(NamedTuple):
    slots: int  # sequences at a time
    rows: int  # of a wide step
    most_pages: int  # of one sequence
    pages: int  # of the pool

    @classmethod
    def fitting(cls, requests: Sequence[Request]) -> "Sizes":
        largest = sorted(request.pages_needed for request in requests)[-MOST_SLOTS:]
        rows = min(sum(len(request.prompt) for request in requests), MOST_ROWS)
        return cls(len(largest), max(rows, len(largest)), largest[-1], sum(largest))

    def cache_shape(self, config: Config) -> tuple[int, ...]:
        return self.pages, PAGE_SIZE, config.num_key_value_heads, config.head_size


class Progress(NamedTuple):
    """What one step did."""

    prompt_tokens: int
    new_tokens: int
    seconds: float


class Engine:
    """A model and its caches. With `ranks`, the layers are placed, and rank 0 runs attention."""

    def __init__(
        self, params: Params, config: Config, sizes: Sizes, dtype: Any, ranks: Ranks | None
    ) -> None:
        self.layers, self.ends = params.layers, params._replace(layers=[])
        self.config, self.sizes, self.ranks = config, sizes, ranks
        alone = functools.partial(model.cached_block, config=config)
        block: Any = ranks.on_each(model.cached_block, config) if ranks else alone
        self.block = jax.jit(block, donate_argnums=2)  # so that the cache is updated in place
        empty: Any = np.zeros(sizes.cache_shape(config), dtype)
        self.caches = [self._put(Cache(empty, empty)) for _ in self.layers]

    def run(self, step: Step) -> np.ndarray:
        """The logits that follow each slot's last token."""
        x = _embed(self.ends.embedding, step, self.config)
        x, placed = self._put((x, step)) if self.ranks else (x, jax.device_put(step))
        for number, layer in enumerate(self.layers):  # one compile serves them all
            x, self.caches[number] = self.block(layer, x, self.caches[number], placed)
        x = self.ranks.parts(x)[0] if self.ranks else x
        return np.asarray(_last_logits(self.ends, x, step.offsets, self.config))

    def _put(self, tree: Any) -> Any:
        if self.ranks is None:
            return jax.tree.map(jnp.array, tree)
        idle = jax.tree.map(np.zeros_like, tree)
        return self.ranks.hand_out([tree, *[idle] * (len(self.ranks.devices) - 1)])


def generate(
    engine: Engine, requests: Sequence[Request], end_tokens: frozenset[int]
) -> Iterator[Progress]:
    """Adds to each request's `new` tokens, and yields after every step."""
    sizes, compiled = engine.sizes, set()
    waiting, free = collections.deque(requests), list(range(sizes.pages))
    active: list[Request] = []
    while waiting or active:
        while waiting and len(active) < sizes.slots:
            active.append(request := waiting.popleft())
            request.pages = [free.pop() for _ in range(request.pages_needed)]
        pieces = _pieces(active, sizes.rows)
        rows = sizes.slots if sum(map(len, pieces)) <= sizes.slots else sizes.rows
        if rows not in compiled:  # kept out of the timing
            engine.run(_pack([], [], rows, sizes))
            compiled.add(rows)

        start, prompt_tokens, new_tokens = time.perf_counter(), 0, 0
        logits = engine.run(_pack(active, pieces, rows, sizes))
        for request, piece, scores in zip(active, pieces, logits, strict=False):
            prompt_tokens += 0 if request.new else len(piece)
            request.cached += len(piece)
            if request.cached >= len(request.prompt):
                new_tokens += 1
                request.new.append(token := request.choose(scores))
                request.done = token in end_tokens or len(request.new) == request.most_new
        free += (page for request in active if request.done for page in request.pages)
        active = [request for request in active if not request.done]
        yield Progress(prompt_tokens, new_tokens, time.perf_counter() - start)


def _pieces(active: Sequence[Request], rows: int) -> list[list[int]]:
    """Each request's tokens for this step. No prompt keeps a decoding one waiting."""
    room, pieces = rows - sum(bool(request.new) for request in active), []
    for request in active:
        pieces.append(request.new[-1:] or request.prompt[request.cached : request.cached + room])
        room -= 0 if request.new else len(pieces[-1])
    return pieces


def _pack(active: Sequence[Request], pieces: Sequence[list[int]], rows: int, sizes: Sizes) -> Step:
    shapes = rows, rows, sizes.slots + 1, (sizes.slots, sizes.most_pages), sizes.slots
    step, start = Step(*(np.zeros(shape, np.int32) for shape in shapes)), 0
    for slot, (request, piece) in enumerate(zip(active, pieces, strict=True)):
        stop, length = start + len(piece), request.cached + len(piece)
        step.tokens[start:stop] = piece
        step.positions[start:stop] = range(request.cached, length)
        step.page_table[slot, : len(request.pages)] = request.pages
        step.lengths[slot] = length
        step.offsets[slot + 1 :] = start = stop
    return step


_embed = jax.jit(model.embed, static_argnames="config")


@jax.jit(static_argnames="config")
def _last_logits(params: Params, x: jax.Array, offsets: jax.Array, config: Config) -> jax.Array:
    return model.logits(params, x[offsets[1:] - 1], config)
