"""The demo from start to end: get a model, quantize it, and serve text three ways."""

import contextlib
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxaclnn.demo import DemoError, batches, checkpoint, serve, text, train
from jaxaclnn.demo.batches import Batch
from jaxaclnn.demo.model import Config

BATCH_TOKENS = 1024
SPLIT_DEVICES = 4


def run(model_name: str | None, text_file: Path | None, steps: int) -> dict[str, Any]:
    """The demo's figures, as `--json` prints them."""
    training_text, paragraphs = text.python_docs()
    if text_file is not None:
        paragraphs = text.read(text_file)
    devices = _devices()
    results: dict[str, Any] = {"model": model_name or "tiny"}
    used: list[Any] = []

    if model_name is None:
        config = train.TINY
        scored = _batches(paragraphs, text.byte_tokens, config)
        params = train.initial_params(config)
        before = serve.on_one_device(params, scored, config, "serving untrained")
        results["loss"] = {"before": before.losses.mean()}
        params, used = train.train(
            params, list(map(text.byte_tokens, training_text)), config, steps
        )
    else:
        found = checkpoint.find(model_name)
        config = found.config
        scored = _batches(paragraphs, checkpoint.tokenizer(found), config)
        params = checkpoint.load(found)

    floats = serve.on_one_device(params, scored, config, "serving float32")
    params = serve.quantize(params)
    w4a8 = serve.on_one_device(params, scored, config, "serving W4A8")
    attention = len(devices) // 2
    split = serve.across_devices(params, scored[:attention], config, devices, attention)

    if "loss" in results:
        results["loss"]["after"] = floats.losses.mean()
    served = {"float32": floats, "w4a8": w4a8, "w4a8_split": split}
    used = [*used, *(choice for way in served.values() for choice in way.backends)]
    return results | {
        "paragraphs": len(paragraphs),
        "predicted_tokens": len(floats.losses),
        "perplexity": {name: math.exp(served[name].losses.mean()) for name in ("float32", "w4a8")},
        "split": {
            "platform": devices[0].platform,
            "attention_devices": attention,
            "expert_devices": len(devices) - attention,
            "predicted_tokens": len(split.losses),
            "max_loss_difference": np.abs(split.losses - w4a8.losses[: len(split.losses)]).max(),
        },
        "tokens_per_second": {name: way.tokens_per_second for name, way in served.items()},
        "peak_memory_bytes": peak_memory(),
        "backends": {choice.operator: choice.backend for choice in used},
    }


def peak_memory() -> int | None:
    """The most host memory that this process has held, in bytes; None on Windows."""
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _batches(
    paragraphs: list[str], tokenize: Callable[[str], list[int]], config: Config
) -> list[Batch]:
    sequences = [tokens for tokens in map(tokenize, paragraphs) if len(tokens) > 1]
    if not sequences:
        raise DemoError("the text has nothing to predict: write a paragraph of two tokens or more")
    longest, limit = max(map(len, sequences)), config.max_position_embeddings
    if longest > limit:
        raise DemoError(
            f"a paragraph has {longest} tokens and the model takes {limit}: add blank lines"
        )
    if max(map(max, sequences)) >= config.vocab_size:
        raise DemoError("the tokenizer has tokens that the model lacks: fetch the checkpoint again")
    return batches.for_serving(sequences, BATCH_TOKENS)


def _devices() -> list[Any]:
    """Devices for split serving: real ones if there are several, else simulated CPU devices."""
    if jax.config.values["jax_num_cpu_devices"] < 2:
        with contextlib.suppress(RuntimeError):  # the caller has started JAX already
            jax.config.update("jax_num_cpu_devices", SPLIT_DEVICES)
    for platform in (None, "cpu"):
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS leaves the CPU out
            if len(jax.local_devices(backend=platform)) > 1:
                return jax.local_devices(backend=platform)[:SPLIT_DEVICES]
    raise DemoError("split serving needs two devices: add cpu to JAX_PLATFORMS")
