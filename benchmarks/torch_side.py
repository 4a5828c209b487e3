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


def attention(lengths: list[int], dtype: str, backward: bool, packed: bool) -> float:
    return _seconds(_attention(tuple(lengths), dtype, backward, packed))


@functools.lru_cache(2)
def _attention(
    lengths: tuple[int, ...], dtype: str, backward: bool, packed: bool
) -> Callable[[], Any]:
    """SDPA on each sequence.

    If `packed`, it takes and returns the arrays that ours does. If not, each sequence is already
    its own contiguous [1, heads, tokens, size], and stays so: the layout that suits torch best.
    """

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        return functional.scaled_dot_product_attention(*qkv, is_causal=True)

    def attend_packed(*qkv: torch.Tensor) -> torch.Tensor:
        pieces = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in qkv), strict=True)
        return torch.cat([attend(*piece)[0].transpose(0, 1) for piece in pieces])

    def one(d_out: torch.Tensor, *qkv: torch.Tensor) -> Any:
        out = (attend_packed if packed else attend)(*qkv)
        return (out, torch.autograd.grad(out, qkv, d_out)) if backward else out

    shapes = [(sum(lengths), 8, 128)] if packed else [(1, 8, length, 128) for length in lengths]
    options = {"dtype": getattr(torch, dtype), "requires_grad": backward}
    calls = [[torch.randn(shape, **options) for _ in range(4)] for shape in shapes]
    return lambda: [one(*tensors) for tensors in calls]


def int4_matmul(rows: list[int], k: int, n: int) -> float:
    return _seconds(_int4_matmul(tuple(rows), k, n))


@functools.lru_cache(1)
def _int4_matmul(rows: tuple[int, ...], k: int, n: int) -> Callable[[], Any]:
    """One call an expert, with no combine: prepacked weights, bfloat16 rows, the largest groups."""
    group, aten = 256, torch.ops.aten
    packed = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (n, k)).int(), 1)
    scales = torch.rand(k // group, n, 2).bfloat16()
    experts = [(torch.randn(m, k).bfloat16(), packed.clone()) for m in rows if m]
    return lambda: [aten._weight_int4pack_mm_for_cpu(x, w, group, scales) for x, w in experts]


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
