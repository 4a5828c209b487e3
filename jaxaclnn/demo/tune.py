"""Tunes an adapter on a text, and saves it in PEFT's format."""

import contextlib
import functools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import optax
from tqdm import tqdm

from jaxaclnn import models
from jaxaclnn.demo import TUNING_STEPS, batches, serve, text
from jaxaclnn.demo.batches import Batch
from jaxaclnn.demo.source import Source
from jaxaclnn.models import Model, ModelError, memory

STEP_TOKENS = 512


class Options(NamedTuple):
    steps: int = TUNING_STEPS
    weights: str | None = None
    rank: int = 8
    learning_rate: float = 1e-3


def run(source: Source, text_file: Path | None, folder: Path, options: Options) -> dict[str, Any]:
    """The figures, as `--json` prints them."""
    parts = text.python_docs() if text_file is None else text.with_held_out(text.read(text_file))
    if not parts[1]:
        raise ModelError("the text has one paragraph, and some are held out: add blank lines")
    found, folder = source.find(), folder.expanduser()
    training, held_out = (text.sequences(x, found.tokenizer, found.config) for x in parts)
    if folder.resolve() == found.checkpoint.folder.resolve():
        raise ModelError(f"{folder} holds the model: give --tune a folder of its own")
    with _saving_in(folder):  # now, and not after hours of work
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()

    weights = options.weights or ("float32" if found.is_quantized else "w4a16")
    model, adapters = found.load(weights)
    adapters = adapters or models.init_adapters(model, jax.random.key(0), rank=options.rank)
    scored = batches.for_serving(held_out, STEP_TOKENS)
    before = serve.scored(model, adapters, scored, "before tuning")
    adapters, seconds = _tuned(
        model, adapters, batches.for_training(training, STEP_TOKENS), options
    )
    after = serve.scored(model, adapters, scored, "after tuning")
    with _saving_in(folder):
        models.save_adapters(model, adapters, folder)
    return {
        "model": source.name,
        "weights": weights,
        "adapter": str(folder),
        "steps": options.steps,
        "predicted_tokens": len(after.losses),
        "perplexity": {"before": before.perplexity, "after": after.perplexity},
        "tokens_per_second": STEP_TOKENS / statistics.median(seconds[1:]) if seconds[1:] else None,
        "peak_memory_bytes": memory.peak(),
    }


def stepper(optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    """One step of tuning. The model is an argument, or its weights would be compiled in."""

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def step(model: Model, adapters: Any, state: Any, batch: Batch) -> tuple[Any, Any, jax.Array]:
        def loss(adapters: Any) -> jax.Array:
            total = models.log_probs(model, *batch, adapters=adapters).sum()
            return -total / batches.predictions(batch.offsets)

        value, gradients = jax.value_and_grad(loss)(adapters)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(adapters, updates), state, value

    return step


def _tuned(
    model: Model, adapters: Any, stream: Iterator[Batch], options: Options
) -> tuple[Any, list[float]]:
    """With the seconds of each step."""
    rate, steps, seconds = options.learning_rate, options.steps, []
    schedule = optax.warmup_cosine_decay_schedule(rate / 4, rate, steps // 10, steps, rate / 10)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    step, state = stepper(optimizer), jax.jit(optimizer.init)(adapters)
    with tqdm(range(steps), "tuning", unit="step", postfix="compiling") as bar:
        for _ in bar:
            start = time.perf_counter()
            adapters, state, loss = step(model, adapters, state, next(stream))
            if not math.isfinite(loss):
                raise ModelError(
                    "the loss is not finite, so nothing is saved: lower --learning-rate"
                )
            seconds.append(time.perf_counter() - start)
            bar.set_postfix_str(f"loss {float(loss):.3f}", refresh=False)
    return adapters, seconds


@contextlib.contextmanager
def _saving_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(
            f"cannot write to {folder} ({error.strerror}): give --tune another"
        ) from None
