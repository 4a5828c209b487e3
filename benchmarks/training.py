"""The demo's training with MXFP8 projections, against the same run in float32."""

import numpy as np

from benchmarks import timing
from benchmarks.peers import Ask
from jaxaclnn.demo import STEPS, batches, run, serve, text, tiny, train

SEEDS = 4


def main(ask: Ask | None) -> None:
    training, held_out = (list(map(text.Bytes().encode, part)) for part in text.python_docs())
    scored = batches.for_serving(held_out, run.BATCH_TOKENS)

    def final_loss(seed: int, mxfp8: bool) -> float:
        model, _ = train.train(tiny.model(seed=seed), training, STEPS, mxfp8)
        return serve.scored(model, None, scored, "in float32").losses.mean()

    # Any rounding sends a run down another path, so one pair of runs would compare noise.
    losses = np.array(
        [[final_loss(seed, mxfp8) for mxfp8 in (True, False)] for seed in range(SEEDS)]
    )
    timing.heading(f"The demo's held-out loss after {STEPS} steps, MXFP8 over float32 training")
    for seed, (low, full) in enumerate(losses):
        timing.line(f"seed {seed}", low / full, f"{low:.4f} over {full:.4f}")
    low, full = losses.mean(0)
    timing.line("the means", low / full, f"{low:.4f} over {full:.4f}", least=0.98, most=1.02)
