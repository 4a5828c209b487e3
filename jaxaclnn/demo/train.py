"""Trains the tiny model, summing weight gradients over micro-batches in MXFP8."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from tqdm import tqdm

import jaxaclnn
from jaxaclnn.demo import batches
from jaxaclnn.demo.batches import Batch, Tokens
from jaxaclnn.models import Model, log_probs
from jaxaclnn.models.model import Layer

MICRO_BATCHES, MICRO_BATCH_TOKENS = 2, 512
_IN_MXFP8 = "qkv", "out"


def gradients(model: Model, micro_batches: Batch, mxfp8: bool = True) -> tuple[jax.Array, Model]:
    """The mean loss over stacked micro-batches, and its gradient."""
    # Without the axes of a stack, since `mx_linear` takes a plain matrix.
    totals = jax.tree.map(lambda weight: jax.new_ref(jnp.zeros_like(weight.squeeze())), model)
    predicted = batches.predictions(micro_batches.offsets)

    def in_mxfp8(stack: Layer, to: Layer) -> Layer:
        """The backward pass of these projections adds straight into their totals."""

        def function(weight: jax.Array, total: Any) -> Any:
            return jax.tree_util.Partial(_mx_linear, weight.squeeze(), total)

        own = {x: jax.tree.map(function, getattr(stack, x), getattr(to, x)) for x in _IN_MXFP8}
        return dataclasses.replace(stack, **own)

    def loss(model: Model, batch: Batch) -> jax.Array:
        if mxfp8:
            stacks = tuple(map(in_mxfp8, model.loops[0], totals.loops[0]))
            model = dataclasses.replace(model, loops=(stacks,))
        return -log_probs(model, *batch).sum() / predicted

    def accumulate(batch: Batch) -> jax.Array:
        value, others = jax.value_and_grad(loss)(model, batch)
        jax.tree.map(lambda total, x: jax.ref.addupdate(total, ..., x.squeeze()), totals, others)
        return value

    mean = jax.lax.map(accumulate, micro_batches).sum()
    return mean, jax.tree.map(lambda total, x: jax.freeze(total).reshape(x.shape), totals, model)


def _mx_linear(weight: jax.Array, total: Any, x: jax.Array) -> jax.Array:
    return jaxaclnn.mx_linear(x, weight, grad_into=total)


def train(
    model: Model, sequences: Sequence[Tokens], steps: int, mxfp8: bool = True
) -> tuple[Model, list[jaxaclnn.Choice]]:
    """The trained model, and the back ends that a step used."""
    schedule = optax.warmup_cosine_decay_schedule(1e-3, 8e-3, steps // 10, steps, 4e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))

    @jax.jit
    def step(model: Any, state: Any, micro_batches: Batch) -> tuple[Any, Any, jax.Array]:
        loss, grads = gradients(model, micro_batches, mxfp8)
        updates, state = optimizer.update(grads, state, model)
        return optax.apply_updates(model, updates), state, loss

    state = jax.jit(optimizer.init)(model)
    stream = batches.for_training(sequences, MICRO_BATCH_TOKENS)
    with tqdm(range(steps), "training", unit="step", postfix="compiling") as bar:
        for _ in bar:
            micro_batches = batches.stack(list(itertools.islice(stream, MICRO_BATCHES)))
            model, state, loss = step(model, state, micro_batches)
            bar.set_postfix_str(f"loss {float(loss):.3f}", refresh=False)
    return model, jaxaclnn.explain(step, model, state, micro_batches)
