"""The torch peers. Reads one JSON request a line and answers each; imports nothing of ours."""

import functools
import json
import math
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


def version() -> str:
    return torch.__version__


def attention(lengths: list[int], dtype: str, backward: bool) -> float:
    return _seconds(_attention(tuple(lengths), dtype, backward))


@functools.lru_cache(1)
def _attention(lengths: tuple[int, ...], dtype: str, backward: bool) -> Callable[[], Any]:
    # Each sequence is already its own contiguous [1, heads, tokens, size], and results are not
    # packed again: the layout that suits torch best.
    def draw(length: int) -> list[torch.Tensor]:
        return [torch.randn(1, 8, length, 128, dtype=getattr(torch, dtype)) for _ in range(4)]

    sequences = [[x.requires_grad_(backward) for x in draw(length)] for length in lengths]

    def one(*tensors: torch.Tensor) -> Any:
        *qkv, d_out = tensors
        out = functional.scaled_dot_product_attention(*qkv, is_causal=True)
        return (out, torch.autograd.grad(out, qkv, d_out)) if backward else out

    return lambda: [one(*tensors) for tensors in sequences]


@torch.inference_mode()
def perplexity(model: str, paragraphs: list[str]) -> dict[str, Any]:
    """transformers in float32, one paragraph at a time."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    encoded = [tokenizer(text, add_special_tokens=False).input_ids for text in paragraphs]
    sequences = [torch.tensor([tokens]) for tokens in encoded if len(tokens) > 1]
    network(sequences[0], use_cache=False)
    start, loss = time.perf_counter(), 0.0
    for tokens in sequences:
        logits = network(tokens, use_cache=False).logits[0, :-1]
        loss += functional.cross_entropy(logits, tokens[0, 1:], reduction="sum").item()
    seconds, total = time.perf_counter() - start, sum(tokens.numel() for tokens in sequences)
    unit = 1 if sys.platform == "darwin" else 1024
    return {
        "version": transformers.__version__,
        "predicted_tokens": total - len(sequences),
        "perplexity": math.exp(loss / (total - len(sequences))),
        "tokens_per_second": total / seconds,
        "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
    }


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for request in sys.stdin:
        name, arguments = json.loads(request)
        print(json.dumps(globals()[name](**arguments)), file=answers, flush=True)
