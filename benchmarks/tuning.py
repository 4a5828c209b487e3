"""A tuning step beside transformers with PEFT. Fails if tuning does not lower the perplexity."""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import time

import jax
import optax

from benchmarks import peers, timing
from jaxaclnn import models
from jaxaclnn.demo import EXAMPLE, batches, text, tune
from jaxaclnn.demo.batches import Batch

RANK = 8


def tuned(model: str, dtype: str) -> dict:
    """The command's own report, from a process whose peak memory is its own."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxaclnn.demo", "--json", "--model", model]
        command += ["--tune", folder, "--dtype", dtype, "--rank", str(RANK)]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def our_timer(name: str, dtype: str, batch: Batch) -> timing.Timer:
    model, optimizer = models.load(name, weights="w4a16", dtype=dtype), optax.adam(1e-4)
    adapters = models.init_adapters(model, jax.random.key(0), rank=RANK)
    step, carried = tune.stepper(optimizer), [adapters, optimizer.init(adapters)]

    def run() -> float:
        start = time.perf_counter()
        carried[:] = jax.block_until_ready(step(model, *carried, batch))[:2]
        return time.perf_counter() - start

    return run


def compare(python: str, name: str, dtype: str, batch: Batch, report: dict) -> None:
    """Each of the peer's settings has a process of its own, and takes turns with ours."""
    ours, own = our_timer(name, dtype, batch), report["peak_memory_bytes"]
    call = {"tokens": batch.tokens.tolist(), "offsets": sorted(set(batch.offsets.tolist()))}
    call |= {"model": name, "dtype": dtype, "rank": RANK}
    timing.heading(f"A step of {tune.STEP_TOKENS} tokens with {dtype} activations")
    for remat in (False, True):
        with peers.process("torch", python) as ask:
            theirs = functools.partial(ask, "tuning_step", **call, remat=remat)
            seconds, peak = timing.race({"ours": ours, "peer": theirs}, 3), ask("peak_memory")
        peer, most = ("PEFT with remat", None) if remat else ("PEFT", 0.25)
        timing.speedup(f"speed over {peer}", seconds["ours"], seconds["peer"], least=2)
        detail = f"{own / 1e9:.2f} GB, peer {peak / 1e9:.2f} GB"
        timing.line(f"peak memory over {peer}", own / peak, detail, most=most)
    before, after = report["perplexity"].values()
    print(
        f"  {report['steps']} steps take the held-out perplexity from {before:.2f} to {after:.2f}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python that has transformers and PEFT")
    parser.add_argument("--model", default=EXAMPLE)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), action="append")
    options = parser.parse_args()

    print(f"{options.model}, int4 experts, rank {RANK}\n{timing.machine()}")
    # First, since a new process starts with its parent's peak.
    reports = {x: tuned(options.model, x) for x in options.dtype or ("float32", "bfloat16")}
    encoded = list(map(models.load_tokenizer(options.model).encode, text.python_docs()[0]))
    batch = next(batches.for_training(encoded, tune.STEP_TOKENS))
    for dtype, report in reports.items():
        compare(options.peers, options.model, dtype, batch, report)
    return any(x["perplexity"]["after"] >= x["perplexity"]["before"] for x in reports.values())


if __name__ == "__main__":
    sys.exit(main())
