"""The demo from start to end: get a model, quantize it, and serve text three ways."""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxaclnn.demo import (
    DemoError,
    batches,
    checkpoint,
    complete,
    memory,
    ranks,
    serve,
    text,
    train,
)
from jaxaclnn.demo.batches import Batch
from jaxaclnn.demo.complete import Options
from jaxaclnn.demo.model import Config

BATCH_TOKENS = 640  # so that a layer's scratch stays below 32 MB, above which glibc maps it anew
SAMPLE = Options(["The return value"], new_tokens=64, temperature=0.5)


def run(
    model_name: str | None, text_file: Path | None, steps: int, sample: bool = False
) -> dict[str, Any]:
    """The demo's figures, as `--json` prints them. The tiny model can add a `sample`."""
    training_text, paragraphs = text.python_docs()
    if text_file is not None:
        paragraphs = text.read(text_file)
    devices = ranks.devices()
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
        scored = _batches(paragraphs, checkpoint.tokenizer(found).encode, config)
        params = checkpoint.load(found)

    floats = serve.on_one_device(params, scored, config, "serving float32")
    params = serve.quantize(params)
    w4a8 = serve.on_one_device(params, scored, config, "serving W4A8")
    attention = len(devices) // 2
    split = serve.across_devices(
        params, scored[:attention], config, ranks.Ranks(devices, attention)
    )

    if "loss" in results:
        results["loss"]["after"] = floats.losses.mean()
    served = {"float32": floats, "w4a8": w4a8, "w4a8_split": split}
    for name, way in served.items():
        if not abs(way.losses.mean()) < math.log(sys.float_info.max):
            raise DemoError(
                f"the {name} perplexity is not finite: the weights or config.json are damaged"
            )
    if sample and model_name is None:
        (completion,) = complete.with_model(params, config, text.BYTES, SAMPLE)["completions"]
        results["sample"] = SAMPLE.prompts[0] + completion["text"]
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
        "peak_memory_bytes": memory.peak(),
        "backends": {choice.operator: choice.backend for choice in used},
    }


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
    text.require_known(map(max, sequences), config.vocab_size)
    return batches.for_serving(sequences, BATCH_TOKENS)
