"""The demo's pretrained model beside transformers. Fails if a perplexity target is missed."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks import peers, timing
from jaxaclnn.demo import EXAMPLE, text

FLOAT_TOLERANCE, W4A8_COST = 0.002, 0.08
BATCH_SIZES = [1, 6, 12]  # paragraphs of similar length that transformers takes at once


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python that has torch and transformers")
    parser.add_argument("--model", default=EXAMPLE)
    parser.add_argument("--text", type=Path)
    options = parser.parse_args()

    command = [sys.executable, "-m", "jaxaclnn.demo", "--json", "--model", options.model]
    command += ["--text", str(options.text)] if options.text else []
    demo = subprocess.run(command, stdout=subprocess.PIPE)
    if demo.returncode:
        return demo.returncode
    ours = json.loads(demo.stdout)
    paragraphs = text.read(options.text) if options.text else text.python_docs()[1]
    with peers.process("torch", options.peers) as ask:
        theirs = ask(
            "perplexity", model=options.model, paragraphs=paragraphs, batch_sizes=BATCH_SIZES
        )
        print(f"\n{timing.machine()}, torch {ask('version')}, transformers {theirs['version']}")

    counts = ours["predicted_tokens"], theirs["predicted_tokens"]
    print(f"{options.model}: {len(paragraphs)} paragraphs, {counts[0]} predicted tokens\n")
    print(f"{'':<24}{'perplexity':>12}{'tokens/s':>10}{'peak GB':>9}")
    rows = [
        (f"transformers, {size} at once", theirs["perplexity"], speed, theirs)
        for size, speed in zip(BATCH_SIZES, theirs["tokens_per_second"], strict=True)
    ]
    for name, perplexity in ours["perplexity"].items():
        rows.append((f"jaxaclnn {name}", perplexity, ours["tokens_per_second"][name], ours))
    for name, perplexity, speed, process in rows:
        print(f"{name:<24}{perplexity:12.4f}{speed:10.1f}{process['peak_memory_bytes'] / 1e9:9.1f}")

    gap = abs(ours["perplexity"]["float32"] / theirs["perplexity"] - 1)
    cost = ours["perplexity"]["w4a8"] / ours["perplexity"]["float32"] - 1
    print(f"\nfloat32 differs from transformers by {gap:.5%} (at most {FLOAT_TOLERANCE:.1%})")
    print(f"W4A8 costs {cost:.1%} (at most {W4A8_COST:.0%})")
    print(
        f"split serving moves a token's loss by {ours['split']['max_loss_difference']:.2g} at most"
    )
    speeds, (single, *batched) = ours["tokens_per_second"], theirs["tokens_per_second"]
    timing.heading(f"W4A8's speed, on {', '.join(sorted(set(ours['backends'].values())))}")
    timing.line("over our float32", speeds["w4a8"] / speeds["float32"], "", least=1.7)
    timing.line("over transformers, a paragraph at a time", speeds["w4a8"] / single, "", least=4)
    timing.line("over transformers in its best batches", speeds["w4a8"] / max(batched), "")
    if counts[0] != counts[1]:
        print(f"the tokenizers disagree: transformers predicted {counts[1]} tokens")
    return 0 if gap <= FLOAT_TOLERANCE and cost <= W4A8_COST and counts[0] == counts[1] else 1


if __name__ == "__main__":
    sys.exit(main())
