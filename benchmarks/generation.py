"""The demo's generation beside llama.cpp, on the same model, tokens and cores."""

import argparse
import functools
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import peers, step_profile, timing
from benchmarks.read import read
from jaxaclnn import models
from jaxaclnn.demo import EXAMPLE, text
from jaxaclnn.models import checkpoint, decoder, generation
from jaxaclnn.models.model import Experts

WARM_STEPS, STEPS, ROUNDS = 2, 6, 25  # the first two make up a turn
SETTINGS = False, True  # of llama.cpp's flash attention


def first_token(model: str) -> dict:
    """The demo's own report, and the seconds from its start to its end."""
    command = [sys.executable, "-m", "jaxaclnn.demo", "--model", model, "--json"]
    command += ["--prompt", "The capital of France is", "--new-tokens", "1"]
    start = time.perf_counter()
    finished = subprocess.run(command, capture_output=True, check=True)
    return json.loads(finished.stdout) | {"seconds": time.perf_counter() - start}


def bytes_of_a_step(model: models.Model, keys: int) -> list[jax.Array]:
    """Arrays as large as all that a step reads, for one sequence of so many keys."""

    def used(node: Any) -> Any:
        is_routed = isinstance(node, Experts)
        return jax.tree.map(lambda x: x[:, : model.config.router.k], node) if is_routed else node

    layers = jax.tree.map(used, model.loops, is_leaf=lambda node: isinstance(node, Experts))
    cache = [jnp.ones(shape, jnp.bfloat16) for shape in decoder.cache_shapes(model, keys, 1)]
    return jax.tree.leaves((layers, model.head.matrices, cache))


def reading(model: models.Model, prompt: list[int], ask: peers.Ask) -> None:
    def ours() -> float:
        (progress,) = generation.steps(model, generation.requests(model.config, [prompt], 1))
        return progress.seconds

    theirs = functools.partial(ask, "begin", texts=[prompt], prompt=len(prompt))
    timers = {flash: functools.partial(theirs, flash=flash) for flash in SETTINGS}
    seconds = timing.race({"ours": ours} | timers, rounds=5, patience=60)
    _report(f"reading a prompt of {len(prompt)}", len(prompt), seconds, least=3)


def decoding(model: models.Model, prompts: list[list[int]], ask: peers.Ask, least: float) -> None:
    """llama.cpp is fed the tokens that we generate. Each entrant goes on where it stopped."""
    length, turn = len(prompts[0]), WARM_STEPS + STEPS
    new_tokens = (ROUNDS + 1) * turn + 1
    completions = models.generate(model, prompts, new_tokens=new_tokens)
    texts = [prompt + x.tokens for prompt, x in zip(prompts, completions, strict=True)]
    steps = step_profile.decoding_steps(model, prompts, new_tokens)

    def ours() -> float:
        seconds = [step.seconds for step in itertools.islice(steps, turn)]
        time.sleep(2 * seconds[-1])  # for the step that has been started
        return statistics.mean(seconds[WARM_STEPS:])

    def theirs(flash: bool) -> float:
        return statistics.mean(ask("steps", count=turn, flash=flash)[WARM_STEPS:])

    timers: dict[Any, timing.Timer] = {"ours": ours}
    for flash in SETTINGS:
        ask("begin", texts=texts, prompt=length, flash=flash)
        timers[flash] = functools.partial(theirs, flash)
    if len(prompts) == 1:
        timers["read"] = timing.timer(read, bytes_of_a_step(model, length + new_tokens // 2))
    seconds = timing.race(timers, rounds=ROUNDS, patience=60)
    label = f"decoding {len(prompts)} after {length:,} tokens"
    _report(label, len(prompts), seconds, least)
    if "read" in seconds:
        timing.slowdown(f"{label}: time over reading", seconds["ours"], seconds["read"])


def _report(label: str, tokens: int, seconds: dict[Any, float], least: float) -> None:
    ours, theirs = tokens / seconds["ours"], tokens / min(seconds[x] for x in SETTINGS)
    timing.line(label, ours / theirs, f"{ours:.1f} to {theirs:.1f} tokens/s", least=least)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llama", required=True, help="a Python that has llama-cpp-python and gguf"
    )
    parser.add_argument("--model", default=EXAMPLE)
    parser.add_argument("--short", action="store_true", help="leave out the context of 8,192")
    options = parser.parse_args()

    found = checkpoint.find(options.model)
    tokens = models.load_tokenizer(options.model).encode("\n\n".join(text.python_docs()[0]))
    model = step_profile.endless(options.model)
    with tempfile.TemporaryDirectory() as folder:
        path, config = (
            f"{folder}/model.gguf",
            json.loads((found.folder / "config.json").read_bytes()),
        )
        config |= config.get("rope_parameters") or {}
        with peers.process("llama", options.llama) as ask:  # apart, to keep its memory out
            ask("convert", folder=str(found.folder), config=config, path=path)
        with peers.process("llama", options.llama) as ask:
            ask("load", path=path)
            timing.heading(f"{options.model} against llama.cpp\n{timing.machine()}")
            reading(model, tokens[:512], ask)
            decoding(model, [tokens[:512]], ask, least=1.3)
            decoding(model, [tokens[i * 64 :][:64] for i in range(8)], ask, least=2)
            theirs = ask("facts")
            if not options.short:
                decoding(model, [tokens[:8192]], ask, least=1.3)
    step_profile.report(model, [tokens[:512]])
    runs = sorted((first_token(options.model) for _ in range(3)), key=lambda x: x["seconds"])
    ours = runs[1]
    timing.slowdown("the first token, over 10 s", ours["seconds"], 10, most=1)
    for name, facts in (("jaxaclnn", ours), (f"llama-cpp-python {theirs['version']}", theirs)):
        peak = facts["peak_memory_bytes"] / 1e9
        print(f"  {name}: {facts['bits_per_weight']:.2f} bits a weight, {peak:.1f} GB at the peak")


if __name__ == "__main__":
    main()
