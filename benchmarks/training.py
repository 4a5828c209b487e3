"""The demo's training with MXFP8 projections, against the same run in float32."""

from benchmarks import timing
from benchmarks.peers import Ask
from jaxaclnn.demo import STEPS, batches, run, serve, text, train


def main(ask: Ask | None) -> None:
    training, held_out = (list(map(text.byte_tokens, part)) for part in text.python_docs())
    scored, config = batches.for_serving(held_out, run.BATCH_TOKENS), train.TINY
    losses = []
    for mxfp8 in (True, False):
        params, _ = train.train(train.initial_params(config), training, config, STEPS, mxfp8)
        losses.append(serve.on_one_device(params, scored, config, "scoring").losses.mean())
    timing.heading(f"The demo's held-out loss after {STEPS} steps")
    ratio, detail = losses[0] / losses[1], f"{losses[0]:.4f} over {losses[1]:.4f}"
    timing.line("MXFP8 training over float32 training", ratio, detail, most=1.02)
