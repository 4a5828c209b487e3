"""Generation with continuous batching, chunked prefill and one pool of pages.

Each step packs a token from every sequence that is decoding, and fills its other rows with pieces
of prompts. A sequence that ends hands its slot and its pages to the next one. Only shapes are
compiled in, and there are two: wide while a prompt is being read, and otherwise a row a slot.
The host starts a step while the last one runs, whose tokens it takes over on the device.
"""

import collections
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaclnn.core import arguments
from jaxaclnn.core.numerics import ceil_div, round_up, take_rows
from jaxaclnn.errors import require
from jaxaclnn.models import decoder, memory, placement, scoring
from jaxaclnn.models.adapters import Adapters, checked
from jaxaclnn.models.decoder import Batch, Cache
from jaxaclnn.models.files import ModelError
from jaxaclnn.models.model import Config, Model

State = tuple[Cache, jax.Array]  # what stays on the device: also each slot's latest token
PAGE_SIZE = 16
_HIGHEST_TEMPERATURE = 1e30  # any above it samples alike, and would overflow


class Completion(NamedTuple):
    """What was generated for one prompt.

    Attributes:
        tokens: the new tokens, with the end token if one came.
        log_probs: the model's own for each of them, whatever the temperature.
    """

    tokens: list[int]
    log_probs: list[float]


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    new_tokens: int,
    temperature: float = 0.0,
    key: jax.Array | None = None,
    adapters: Adapters | None = None,
    batch_size: int = 8,
    chunk_size: int = 512,
) -> list[Completion]:
    """Continues each prompt until the checkpoint's end token, or for `new_tokens`.

    Call it outside `jit`. It compiles two steps, which later calls of similar sizes use again.

    Args:
        prompts: lists of token ids.
        temperature: 0 takes the likeliest token.
        key: needed to sample. A prompt's draws depend on it and on the prompt's place in the list.
        adapters: from `init_adapters` or `load_adapters`.
        batch_size: the most sequences in a step.
        chunk_size: the most tokens in a step, which cuts long prompts into pieces.
    """
    checked(model, adapters)
    waiting = requests(model.config, prompts, new_tokens)
    for _ in steps(model, waiting, temperature, key, adapters, batch_size, chunk_size):
        pass
    return [Completion(request.tokens, request.log_probs) for request in waiting]


@dataclass
class Request:
    number: int
    prompt: list[int]
    most_new: int
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    cached: int = 0  # tokens that are in `pages` once the steps started so far have run
    pages: list[int] = field(default_factory=list)
    done: bool = False

    @property
    def pages_needed(self) -> int:
        return ceil_div(len(self.prompt) + self.most_new, PAGE_SIZE)

    @property
    def is_decoding(self) -> bool:
        return self.cached >= len(self.prompt)

    @property
    def needs_a_step(self) -> bool:
        return not self.done and self.cached + 1 < len(self.prompt) + self.most_new


class Progress(NamedTuple):
    """What one step did."""

    prompt_tokens: int
    new_tokens: int
    seconds: float


class _Started(NamedTuple):
    """A step whose results the host has not seen."""

    answered: dict[int, Request]  # by slot, those that get a token
    prompt_tokens: int
    results: Any


def requests(config: Config, prompts: Any, new_tokens: int) -> list[Request]:
    """Checks the prompts, for which no weights are needed."""
    if config.generation_refusal:
        raise ModelError(config.generation_refusal)
    new_tokens, found = arguments.static_int("new_tokens", new_tokens, 1), []
    for number, prompt in enumerate(prompts):
        name = f"prompts[{number}]"
        ids = arguments.known(arguments.indices(name, prompt))
        require(ids is not None, name, "a traced value", "ids: call generate outside jit")
        assert ids is not None
        require(ids.ndim == 1 and ids.size, name, f"shape {ids.shape}", "a list of some token ids")
        known = (ids >= 0) & (ids < config.vocabulary)
        arguments.expect(name, ids, known, f"ids below {config.vocabulary}")
        got = f"{len(ids)} tokens, and {new_tokens} new ones"
        fits = len(ids) + new_tokens <= config.context
        require(fits, name, got, f"them to fit the model's context of {config.context}")
        found.append(Request(number, ids.tolist(), new_tokens))
    return found


def steps(
    model: Model,
    requests: Sequence[Request],
    temperature: float = 0.0,
    key: jax.Array | None = None,
    adapters: Adapters | None = None,
    batch_size: int = 8,
    chunk_size: int = 512,
) -> Iterator[Progress]:
    """Adds to each request's `tokens`, and yields after every step."""
    sampling = _sampling(temperature, key)
    slots = min(arguments.static_int("batch_size", batch_size, 1), len(requests))
    chunk_size = arguments.static_int("chunk_size", chunk_size, 1)
    if not requests:
        return
    wide = max(min(_rounded(sum(len(x.prompt) for x in requests)), chunk_size), slots)
    largest = sorted(request.pages_needed for request in requests)[-slots:]
    table, free = (slots, _rounded(largest[-1])), list(range(_rounded(sum(largest))))
    state, compiled, clock = _empty_state(model, len(free), slots), set(), 0.0

    def start(active: Sequence[Request], pieces: Sequence[list[int]], rows: int) -> _Started:
        nonlocal state
        batch = _pack(active, pieces, rows, table)
        results, state = _step(model, state, adapters, sampling, *batch)
        prompt_tokens = 0
        for request, piece in zip(active, pieces, strict=True):
            prompt_tokens += 0 if request.is_decoding else len(piece)
            request.cached += len(piece)
        answered = {slot: x for slot, x in enumerate(active) if x.is_decoding}
        return _Started(answered, prompt_tokens, results)

    def finish(step: _Started | None) -> Iterator[Progress]:
        nonlocal clock
        if step is None:
            return
        tokens, log_probs = (np.asarray(x).tolist() for x in step.results)
        # One that met its end token in the step before has had a row for nothing.
        live = {slot: x for slot, x in step.answered.items() if not x.done}
        for slot, request in live.items():
            _extend(model.config, request, tokens[slot], log_probs[slot])
        began, clock = clock, time.perf_counter()
        if live or step.prompt_tokens:
            yield Progress(step.prompt_tokens, len(live), clock - began)

    waiting = collections.deque(requests)
    running: _Started | None = None
    active: list[Request] = []
    while True:
        free += (page for x in active if not x.needs_a_step for page in x.pages)
        active = [request for request in active if request.needs_a_step]
        while waiting and len(active) < slots:
            active.append(request := waiting.popleft())
            # In rising order, in which a CPU reads them fastest.
            request.pages = sorted(free.pop() for _ in range(request.pages_needed))
        if not active:
            break
        pieces = _pieces(active, wide, running)
        rows = slots if sum(map(len, pieces)) <= slots else wide
        if rows in compiled:
            before, running = running, start(active, pieces, rows)
            yield from finish(before)
        elif running:  # its tokens need not wait for the compiler
            yield from finish(running)
            running = None
        else:  # kept out of the timing
            jax.block_until_ready(start([], [], rows).results)
            compiled.add(rows)
            clock = time.perf_counter()
    yield from finish(running)


def _sampling(temperature: Any, key: Any) -> tuple[Any, jax.Array] | None:
    temperature = arguments.static_float("temperature", temperature)
    require(temperature >= 0, "temperature", temperature, "a number of at least 0")
    if not temperature:
        return None
    key = arguments.random_key("key", key, "because the temperature is not 0")
    return np.float32(min(temperature, _HIGHEST_TEMPERATURE)), key


def _rounded(size: int) -> int:
    """Up by a quarter at most, so that calls of similar sizes share their programs."""
    return round_up(size, 1 << max(size.bit_length() - 3, 0))


def _empty_state(model: Model, pages: int, slots: int) -> State:
    """Beside activations that are rounded to int8, bfloat16 loses nothing that matters."""
    dtype = jnp.dtype(jnp.bfloat16 if model.quantize_activations else model.dtype)
    shapes = decoder.cache_shapes(model, pages, PAGE_SIZE)
    needed = sum(map(math.prod, shapes)) * dtype.itemsize
    memory.require_room(needed, "the cache takes", "give fewer or shorter prompts")
    cache = tuple(placement.zeros_on_each(model, shape, dtype) for shape in shapes)
    return cache, placement.zeros_on_each(model, (slots,), jnp.int32)


def _pieces(active: Sequence[Request], rows: int, running: _Started | None) -> list[list[int]]:
    """Each request's tokens for this step. No prompt keeps a decoding one waiting.

    `~slot` stands for the token that the `running` step chooses in that slot.
    """
    room, pieces = rows - sum(request.is_decoding for request in active), []
    slots = {x.number: slot for slot, x in running.answered.items()} if running else {}
    for request in active:
        if request.is_decoding:
            pieces.append([~slots[request.number]] if running else request.tokens[-1:])
        else:
            pieces.append(request.prompt[request.cached : request.cached + room])
            room -= len(pieces[-1])
    return pieces


def _pack(
    active: Sequence[Request], pieces: Sequence[list[int]], rows: int, table: tuple[int, int]
) -> tuple[Batch, np.ndarray]:
    """The step's batch, and the number of each slot's request."""
    shapes = rows, rows, table[0] + 1, table, table[0]
    batch, start = Batch(*(np.zeros(shape, np.int32) for shape in shapes)), 0
    numbers = np.zeros(table[0], np.int32)
    for slot, (request, piece) in enumerate(zip(active, pieces, strict=True)):
        stop, length = start + len(piece), request.cached + len(piece)
        batch.tokens[start:stop] = piece
        batch.positions[start:stop] = range(request.cached, length)
        batch.page_table[slot, : len(request.pages)] = request.pages
        batch.lengths[slot], numbers[slot] = length, request.number
        batch.offsets[slot + 1 :] = start = stop
    return batch, numbers


def _extend(config: Config, request: Request, token: int, log_prob: float) -> None:
    if not math.isfinite(log_prob):
        raise ModelError("the logits are not finite: the weights or config.json are damaged")
    request.tokens.append(token)
    request.log_probs.append(log_prob)
    request.done = token in config.end_tokens or len(request.tokens) == request.most_new


@jax.jit(donate_argnums=1)  # so that the cache is updated in place
def _step(model: Model, state: State, *others: Any) -> Any:
    return placement.on_first_rank(_next_tokens, model, state, *others)


def _next_tokens(
    model: Model,
    state: State,
    has_tokens: Any,
    adapters: Adapters | None,
    sampling: tuple[jax.Array, jax.Array] | None,
    batch: Batch,
    numbers: jax.Array,
) -> tuple[tuple[jax.Array, jax.Array], State]:
    """The token that follows each slot's last, and its log-probability."""
    cache, latest = state
    tokens = jnp.where(batch.tokens < 0, take_rows(latest, ~batch.tokens), batch.tokens)
    batch = jax.tree.map(lambda x: jnp.where(has_tokens, x, 0), batch._replace(tokens=tokens))
    x, cache = decoder.hidden_states(model, adapters, batch, cache)
    scores = merits = decoder.logits(model, x[batch.offsets[1:] - 1], len(numbers))
    if sampling:
        temperature, key = sampling

        def noise(number: jax.Array, position: jax.Array) -> jax.Array:
            own = jax.random.fold_in(jax.random.fold_in(key, number), position)
            return jax.random.gumbel(own, scores.shape[1:], jnp.float32)

        merits = scores + temperature * jax.vmap(noise)(numbers, batch.lengths)
    tokens = lax.top_k(merits, 1)[1][:, 0]  # several times as fast as `argmax` on a CPU
    return (tokens, scoring.of_tokens(scores, tokens)), (cache, tokens)
