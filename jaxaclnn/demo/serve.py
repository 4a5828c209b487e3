"""Scores batches of text, and finds the devices for attention and experts apart."""

import contextlib
import math
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

import jaxaclnn
from jaxaclnn.demo import batches
from jaxaclnn.demo.batches import Batch
from jaxaclnn.models import Model, ModelError, log_probs

_MOST_DEVICES = 4


class Served(NamedTuple):
    losses: np.ndarray  # of each predicted token
    tokens_per_second: float  # once compiled

    @property
    def perplexity(self) -> float:
        return math.exp(self.losses.mean())


def scored(model: Model, adapters: Any, text: Sequence[Batch], label: str) -> Served:
    with tqdm(text, f"scoring {label}", unit="batch") as bar:
        log_probs(model, *batches.empty_like(text[0]), adapters=adapters).block_until_ready()
        start = time.perf_counter()
        each = [np.asarray(log_probs(model, *x, adapters=adapters))[x.predicts] for x in bar]
        speed = sum(int(batch.offsets[-1]) for batch in text) / (time.perf_counter() - start)
    losses = -np.concatenate(each, dtype=np.float64)
    if not abs(losses.mean()) < math.log(sys.float_info.max):
        raise ModelError(
            f"the perplexity {label} is not finite: the weights or config.json are damaged"
        )
    return Served(losses, speed)


def backends(model: Model, adapters: Any, batch: Batch) -> list[jaxaclnn.Choice]:
    return jaxaclnn.explain(lambda x, more: log_probs(x, *batch, adapters=more), model, adapters)


def mesh() -> jax.sharding.Mesh:
    """Of real devices if there are several, else of simulated CPUs. Call it before JAX starts."""
    if jax.config.values["jax_num_cpu_devices"] < 2:
        with contextlib.suppress(RuntimeError):  # the caller has started JAX already
            jax.config.update("jax_num_cpu_devices", _MOST_DEVICES)
    for platform in (None, "cpu"):
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS leaves the CPU out
            if len(devices := jax.local_devices(backend=platform)) > 1:
                return jax.sharding.Mesh(np.array(devices[:_MOST_DEVICES]), ("ranks",))
    raise ModelError("split serving needs two devices: add cpu to JAX_PLATFORMS")
