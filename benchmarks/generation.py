"""The demo's generation beside llama.cpp, on the same model, tokens and cores."""

import argparse
import dataclasses
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import peers, timing
from jaxaclnn import models
from jaxaclnn.demo import EXAMPLE, text
from jaxaclnn.models import checkpoint, generation

PROMPT_TOKENS, STEPS, ROUNDS = 512, 32, 5


def first_token(model: str) -> dict:
    """The demo's own report, and the seconds from its start to its end."""
    command = [sys.executable, "-m", "jaxaclnn.demo", "--model", model, "--json"]
    command += ["--prompt", "The capital of France is", "--new-tokens", "1"]
    start = time.perf_counter()
    finished = subprocess.run(command, capture_output=True, check=True)
    return json.loads(finished.stdout) | {"seconds": time.perf_counter() - start}


def our_steps(model: models.Model, texts: list[list[int]], prompt: int) -> list[float]:
    """The seconds of each step. The next token is always the text's own."""
    requests, seconds = (
        generation.requests(model.config, [x[:prompt] for x in texts], STEPS + 1),
        [],
    )
    for progress in generation.steps(model, requests):
        seconds.append(progress.seconds)
        for request, whole in zip(requests, texts, strict=True):
            request.tokens[:] = whole[prompt:][: len(request.tokens)]
    return seconds


def compare(model: models.Model, tokens: list[int], count: int, ask: peers.Ask) -> None:
    prompt = PROMPT_TOKENS // count
    texts = [tokens[i * (prompt + STEPS) :][: prompt + STEPS] for i in range(count)]
    entrants = {"ours": functools.partial(our_steps, model, texts, prompt)}
    for flash in (False, True):
        entrants[flash] = functools.partial(ask, "steps", texts=texts, prompt=prompt, flash=flash)
    runs = [{name: run() for name, run in entrants.items()} for _ in range(1 + ROUNDS)][1:]

    def line(label: str, part: slice, size: int, least: float | None) -> None:
        ours, *theirs = (
            size / statistics.median(x for run in runs for x in run[name][part])
            for name in entrants
        )
        detail = f"{ours:.1f} to {max(theirs):.1f} tokens/s"
        timing.line(label, ours / max(theirs), detail, least=least)

    line(f"reading {count} x {prompt} tokens", slice(1), PROMPT_TOKENS, 2 if count == 1 else None)
    line(f"decoding {count}", slice(1, None), count, 0.9 if count == 1 else 1.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llama", required=True, help="a Python that has llama-cpp-python and gguf"
    )
    parser.add_argument("--model", default=EXAMPLE)
    options = parser.parse_args()

    found = checkpoint.find(options.model)
    tokens = models.load_tokenizer(options.model).encode("\n\n".join(text.python_docs()[1]))
    model = models.load(options.model, weights="w4a8")
    model = dataclasses.replace(
        model, config=dataclasses.replace(model.config, end_tokens=frozenset())
    )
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
            for count in (1, 8):
                compare(model, tokens, count, ask)
            theirs = ask("facts")
    ours = first_token(options.model)
    timing.slowdown("the first token, over 30 s", ours["seconds"], 30, most=1)
    for name, facts in (("jaxaclnn", ours), (f"llama-cpp-python {theirs['version']}", theirs)):
        peak = facts["peak_memory_bytes"] / 1e9
        print(f"  {name}: {facts['bits_per_weight']:.2f} bits a weight, {peak:.1f} GB at the peak")


if __name__ == "__main__":
    main()
