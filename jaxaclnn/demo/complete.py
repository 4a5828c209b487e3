"""The demo with prompts: from a model and their text to completions."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TextIO

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.demo import DemoError, checkpoint, memory, ranks, serve, text, train
from jaxaclnn.demo.generate import Engine, Progress, Request, Sizes, generate
from jaxaclnn.demo.model import Config, Params


class Options(NamedTuple):
    prompts: Sequence[str]
    new_tokens: int = 64
    weights: str = "w4a8"
    temperature: float = 0.0
    seed: int = 0
    split: bool = False


def run(
    model_name: str | None, steps: int, options: Options, stream: TextIO | None
) -> dict[str, Any]:
    """The completions and their speed, as `--json` prints them."""
    apart = ranks.Ranks(ranks.devices(), attention=1) if options.split else None
    found = None if model_name is None else checkpoint.find(model_name)
    config = found.config if found else train.TINY
    tokenizer = text.BYTES
    if found:
        tokenizer = checkpoint.tokenizer(found)._replace(end_tokens=found.end_tokens)
    _requests(config, tokenizer, options)  # a bad prompt should not wait for the weights
    if found:
        params = checkpoint.load(found)
    else:
        sequences = list(map(text.byte_tokens, text.python_docs()[0]))
        params, _ = train.train(train.initial_params(config), sequences, config, steps)
    if options.weights == "w4a8":
        params = serve.quantize(params)
    if apart:
        for number, layer in enumerate(params.layers):  # in place, to hold one copy of them
            params.layers[number] = apart.place(layer)
    results = with_model(params, config, tokenizer, options, apart, stream)
    return {"model": model_name or "tiny", "weights": options.weights, **results}


def with_model(
    params: Params,
    config: Config,
    tokenizer: text.Tokenizer,
    options: Options,
    apart: ranks.Ranks | None = None,
    stream: TextIO | None = None,
) -> dict[str, Any]:
    requests = _requests(config, tokenizer, options)
    engine = Engine(params, config, Sizes.fitting(requests), _cache_type(options), apart)
    printer, steps = _Printer(options.prompts, requests, tokenizer), []
    for progress in generate(engine, requests, tokenizer.end_tokens):
        steps.append(progress)
        if stream:
            print(printer.fresh_text(), end="", file=stream, flush=True)
    return {
        "completions": [{"tokens": x.new, "text": _text(x, tokenizer)} for x in requests],
        "tokens_per_second": _speeds(steps),
        "bits_per_weight": _bits_per_weight(params),
        "peak_memory_bytes": memory.peak(),
    }


def _requests(config: Config, tokenizer: text.Tokenizer, options: Options) -> list[Request]:
    requests, limit = [], config.max_position_embeddings
    for number, prompt in enumerate(options.prompts):
        name = f"prompt {number + 1}" if len(options.prompts) > 1 else "the prompt"
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise DemoError(f"{name} is not UTF-8 text: give it in UTF-8")
        if not (tokens := tokenizer.encode(prompt)):
            raise DemoError(f"{name} is empty: give --prompt some text to continue")
        if len(tokens) + options.new_tokens > limit:
            raise DemoError(
                f"{name} has {len(tokens)} tokens, and with {options.new_tokens} new ones that is "
                f"beyond the model's context of {limit}: shorten it, or lower --new-tokens"
            )
        text.require_known(tokens, config.vocab_size)
        rng = np.random.default_rng([options.seed, number])  # its own, whatever shares its steps
        choose = functools.partial(_choose, options.temperature, rng)
        requests.append(Request(tokens, options.new_tokens, choose))
    entries = 2 * config.num_hidden_layers * math.prod(Sizes.fitting(requests).cache_shape(config))
    needed = entries * _cache_type(options).itemsize
    memory.require_room(needed, "the cache takes", "give fewer or shorter prompts")
    return requests


def _cache_type(options: Options) -> np.dtype:
    return jnp.dtype(jnp.float32 if options.weights == "float32" else jnp.bfloat16)


def _choose(temperature: float, rng: np.random.Generator, logits: np.ndarray) -> int:
    if temperature:
        logits = logits + temperature * rng.gumbel(size=len(logits))
    if not math.isfinite(logits[token := int(logits.argmax())]):
        raise DemoError("the logits are not finite: the weights or config.json are damaged")
    return token


def _text(request: Request, tokenizer: text.Tokenizer) -> str:
    """What the new tokens add. Decoded alone, they could lose their first space."""
    new = [token for token in request.new if token not in tokenizer.end_tokens]
    context = request.prompt[-8:]
    before, after = tokenizer.decode(context), tokenizer.decode(context + new)
    return after[len(before) :] if after.startswith(before) else tokenizer.decode(new)


class _Printer:
    """Follows one completion at a time, in the order of the prompts."""

    def __init__(
        self, prompts: Sequence[str], requests: Sequence[Request], tokenizer: text.Tokenizer
    ) -> None:
        self.left, self.tokenizer, self.shown = (
            list(zip(prompts, requests, strict=True)),
            tokenizer,
            0,
        )

    def fresh_text(self) -> str:
        fresh = ""
        while self.left:
            prompt, request = self.left[0]
            whole = prompt + _text(request, self.tokenizer)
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


def _bits_per_weight(params: Params) -> float:
    """Of the matrices that tokens are multiplied by."""
    head = params.embedding if params.head is None else params.head
    matrices = [head, *(w for x in params.layers for w in (x.qkv, x.out, x.router, x.up, x.down))]
    stored = sum(part.nbytes for part in jax.tree.leaves(matrices))
    return 8 * stored / sum(math.prod(w.shape) for w in matrices)
