"""The demo from start to end: get a model, quantize it, and score text three ways."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxaclnn import models
from jaxaclnn.demo import batches, complete, serve, text, tiny, train
from jaxaclnn.demo.complete import Options
from jaxaclnn.demo.source import Source
from jaxaclnn.models import memory

BATCH_TOKENS = 640  # so that a layer's scratch stays below 32 MB, above which glibc maps it anew
SAMPLE = Options(["The return value"], new_tokens=64, temperature=0.5)


def run(
    source: Source | None, text_file: Path | None, steps: int, sample: bool = False
) -> dict[str, Any]:
    """The demo's figures, as `--json` prints them. The tiny model can add a `sample`."""
    training_text, paragraphs = text.python_docs()
    if text_file is not None:
        paragraphs = text.read(text_file)
    mesh, found = serve.mesh(), source and source.find()
    tokenizer, config = (found.tokenizer, found.config) if found else (text.Bytes(), tiny.CONFIG)
    scored = batches.for_serving(text.sequences(paragraphs, tokenizer, config), BATCH_TOKENS)
    results: dict[str, Any] = {"model": source.name if source else "tiny"}
    used: list[Any] = []

    if found:
        floats = serve.scored(*found.load("float32"), scored, "in float32")
        model, adapters = found.load("w4a8")
    else:
        before = serve.scored(model := tiny.model(), None, scored, "untrained")
        model, used = train.train(model, text.sequences(training_text, tokenizer, config), steps)
        floats = serve.scored(model, None, scored, "in float32")
        results["loss"] = {"before": before.losses.mean(), "after": floats.losses.mean()}
        model, adapters = tiny.rounded(model, "w4a8"), None
    w4a8 = serve.scored(model, adapters, scored, "in W4A8")
    used += serve.backends(model, adapters, scored[0])
    if sample and not found:
        (completion,) = complete.completed(model, None, tokenizer, SAMPLE)["completions"]
        results["sample"] = SAMPLE.prompts[0] + completion["text"]
    attention = mesh.size // 2
    model = models.split(model, mesh, attention_ranks=attention)
    split = serve.scored(model, adapters, scored[:1], "in W4A8, split")
    used += serve.backends(model, adapters, scored[0])

    served = {"float32": floats, "w4a8": w4a8, "w4a8_split": split}
    return results | {
        "paragraphs": len(paragraphs),
        "predicted_tokens": len(floats.losses),
        "perplexity": {"float32": floats.perplexity, "w4a8": w4a8.perplexity},
        "split": {
            "platform": mesh.devices[0].platform,
            "attention_devices": attention,
            "expert_devices": mesh.size - attention,
            "predicted_tokens": len(split.losses),
            "max_loss_difference": np.abs(split.losses - w4a8.losses[: len(split.losses)]).max(),
        },
        "tokens_per_second": {name: way.tokens_per_second for name, way in served.items()},
        "peak_memory_bytes": memory.peak(),
        "backends": {choice.operator: choice.backend for choice in used},
    }
