"""The demo with prompts: from a model and their text to completions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TextIO

import jax
import numpy as np

from jaxaclnn import models
from jaxaclnn.demo import serve, text, tiny, train
from jaxaclnn.demo.source import Source
from jaxaclnn.models import Config, Model, ModelError, generation, memory
from jaxaclnn.models.generation import Progress, Request
from jaxaclnn.models.model import is_matrix


class Options(NamedTuple):
    prompts: Sequence[str]
    new_tokens: int = 64
    weights: str | None = None
    temperature: float = 0.0
    seed: int = 0
    split: bool = False
    chat: bool = False


def run(
    source: Source | None, steps: int, options: Options, stream: TextIO | None
) -> dict[str, Any]:
    """The completions and their speed, as `--json` prints them."""
    mesh = serve.mesh() if options.split else None
    found = source and source.find()
    tokenizer = found.tokenizer if found else text.Bytes()
    requests = _requests(found.config if found else tiny.CONFIG, tokenizer, options)
    weights = options.weights or ("float32" if found and found.is_quantized else "w4a8")
    if found:
        model, adapters = found.load(weights)
    else:
        sequences = text.sequences(text.python_docs()[0], tokenizer, tiny.CONFIG)
        model, adapters = (
            tiny.rounded(train.train(tiny.model(), sequences, steps)[0], weights),
            None,
        )
    if mesh:
        model = models.split(model, mesh, attention_ranks=1)
    results = completed(model, adapters, tokenizer, options, requests, stream)
    return {"model": source.name if source else "tiny", "weights": weights, **results}


def completed(
    model: Model,
    adapters: Any,
    tokenizer: text.Tokenizer,
    options: Options,
    requests: Sequence[Request] = (),
    stream: TextIO | None = None,
) -> dict[str, Any]:
    requests = requests or _requests(model.config, tokenizer, options)
    text_of = functools.partial(_text, tokenizer=tokenizer, end_tokens=model.config.end_tokens)
    shown = [""] * len(requests) if options.chat else options.prompts
    printer, steps = _Printer(shown, requests, text_of), []
    key = None
    if options.temperature:  # a seed may be longer than a key
        key = jax.random.key(np.random.SeedSequence(options.seed).generate_state(1)[0])
    for progress in generation.steps(model, requests, options.temperature, key, adapters):
        steps.append(progress)
        if stream:
            print(printer.fresh_text(), end="", file=stream, flush=True)
    return {
        "completions": [{"tokens": x.tokens, "text": text_of(x)} for x in requests],
        "tokens_per_second": _speeds(steps),
        "bits_per_weight": _bits_per_weight(model),
        "peak_memory_bytes": memory.peak(),
    }


def _requests(config: Config, tokenizer: Any, options: Options) -> list[Request]:
    prompts = []
    for number, prompt in enumerate(options.prompts):
        name = f"prompt {number + 1}" if len(options.prompts) > 1 else "the prompt"
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise ModelError(f"{name} is not UTF-8 text: give it in UTF-8")
        if options.chat and prompt:
            prompt = tokenizer.chat([{"role": "user", "content": prompt}])
        if not (tokens := tokenizer.encode(prompt)):
            raise ModelError(f"{name} is empty: give --prompt some text to continue")
        if len(tokens) + options.new_tokens > config.context:
            raise ModelError(
                f"{name} has {len(tokens)} tokens, and with {options.new_tokens} new ones that is "
                f"beyond the model's context of {config.context}: shorten it, or lower --new-tokens"
            )
        text.require_known(tokens, config.vocabulary)
        prompts.append(tokens)
    return generation.requests(config, prompts, options.new_tokens)


def _text(request: Request, tokenizer: text.Tokenizer, end_tokens: frozenset[int]) -> str:
    """What the new tokens add. Decoded alone, they could lose their first space."""
    new = [token for token in request.tokens if token not in end_tokens]
    context = request.prompt[-8:]
    before, after = tokenizer.decode(context), tokenizer.decode(context + new)
    return after[len(before) :] if after.startswith(before) else tokenizer.decode(new)


class _Printer:
    """Follows one completion at a time, in the order of the prompts."""

    def __init__(
        self, prompts: Sequence[str], requests: Sequence[Request], text_of: Callable[[Request], str]
    ) -> None:
        self.left = list(zip(prompts, requests, strict=True))
        self.text_of, self.shown = text_of, 0

    def fresh_text(self) -> str:
        fresh = ""
        while self.left:
            prompt, request = self.left[0]
            whole = prompt + self.text_of(request)
            if not request.done:
                ready = whole.rstrip("\ufffd")  # the next token may finish that character
                fresh, self.shown = fresh + ready[self.shown :], max(len(ready), self.shown)
                break
            del self.left[0]
            fresh, self.shown = fresh + whole[self.shown :] + ("\n\n" if self.left else "\n"), 0
        return fresh


def _speeds(steps: Sequence[Progress]) -> dict[str, float | None]:
    """A step that reads any of a prompt counts as prefill."""
    prefill = [(step.prompt_tokens, step.seconds) for step in steps if step.prompt_tokens]
    decode = [(step.new_tokens, step.seconds) for step in steps if not step.prompt_tokens]
    return {
        name: sum(tokens for tokens, _ in part) / sum(took for _, took in part) if part else None
        for name, part in (("prefill", prefill), ("decode", decode))
    }


def _bits_per_weight(model: Model) -> float:
    """Of the matrices that tokens are multiplied by."""
    in_layers = [x for x in jax.tree.leaves(model.loops, is_matrix) if len(x.shape) == 4]
    matrices = [*model.head.matrices, *in_layers]
    stored = sum(part.nbytes for part in jax.tree.leaves(matrices))
    return 8 * stored / sum(math.prod(w.shape) for w in matrices)
