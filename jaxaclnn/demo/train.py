"""Trains the tiny configuration, summing weight gradients over micro-batches in MXFP8."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jaxaclnn
from jaxaclnn.demo import batches, model
from jaxaclnn.demo.batches import Batch, Tokens
from jaxaclnn.demo.model import Config, Layer, MXWeight, Params

TINY = Config(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=8,
    num_experts_per_tok=2,
    attention_multiplier=32**-0.5,
    embedding_multiplier=12.0,
    residual_multiplier=0.5,
)
MICRO_BATCHES, MICRO_BATCH_TOKENS = 2, 512


def initial_params(config: Config, seed: int = 0) -> Params:
    rng = np.random.default_rng(seed)
    hidden, inner, experts = config.hidden_size, config.intermediate_size, config.num_local_experts
    heads = config.num_attention_heads + 2 * config.num_key_value_heads

    def matrix(*shape: int) -> jax.Array:
        return jnp.asarray(rng.normal(0, shape[-2] ** -0.5, shape), jnp.float32)

    def layer() -> Layer:
        return Layer(
            attention_norm=jnp.ones(hidden),
            qkv=matrix(hidden, heads * config.head_size),
            out=matrix(hidden, hidden),
            expert_norm=jnp.ones(hidden),
            router=matrix(hidden, experts),
            up=matrix(experts, hidden, 2 * inner),
            down=matrix(experts, inner, hidden),
        )

    layers = [layer() for _ in range(config.num_hidden_layers)]
    return Params(matrix(config.vocab_size, hidden) / 4, layers, jnp.ones(hidden))


def gradients(
    params: Params, micro_batches: Batch, config: Config, mxfp8: bool = True
) -> tuple[jax.Array, Params]:
    """The mean loss over stacked micro-batches, and its gradient."""
    totals = jax.tree.map(lambda weight: jax.new_ref(jnp.zeros_like(weight)), params)
    predicted = jnp.sum(micro_batches.targets >= 0, dtype=jnp.float32)

    def loss(params: Params, batch: Batch) -> jax.Array:
        if mxfp8:  # the backward pass of these projections adds straight into their totals
            layers = [
                layer._replace(qkv=MXWeight(layer.qkv, to.qkv), out=MXWeight(layer.out, to.out))
                for layer, to in zip(params.layers, totals.layers, strict=True)
            ]
            params = params._replace(layers=layers)
        return model.token_losses(params, batch, config).sum() / predicted

    def accumulate(batch: Batch) -> jax.Array:
        value, others = jax.value_and_grad(loss)(params, batch)
        jax.tree.map(lambda total, part: jax.ref.addupdate(total, ..., part), totals, others)
        return value

    return jax.lax.map(accumulate, micro_batches).sum(), jax.tree.map(jax.freeze, totals)


def train(
    params: Params, sequences: Sequence[Tokens], config: Config, steps: int, mxfp8: bool = True
) -> tuple[Params, list[jaxaclnn.Choice]]:
    """The trained parameters, and the back ends that a step used."""
    schedule = optax.warmup_cosine_decay_schedule(1e-3, 8e-3, steps // 10, steps, 4e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))

    @jax.jit
    def step(params: Any, state: Any, micro_batches: Batch) -> tuple[Any, Any, jax.Array]:
        loss, grads = gradients(params, micro_batches, config, mxfp8)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    state = jax.jit(optimizer.init)(params)
    stream = batches.for_training(sequences, MICRO_BATCH_TOKENS)
    with tqdm(range(steps), "training", unit="step", postfix="compiling") as bar:
        for _ in bar:
            micro_batches = batches.stack(list(itertools.islice(stream, MICRO_BATCHES)))
            params, state, loss = step(params, state, micro_batches)
            bar.set_postfix_str(f"loss {float(loss):.3f}", refresh=False)
    return params, jaxaclnn.explain(step, params, state, micro_batches)
