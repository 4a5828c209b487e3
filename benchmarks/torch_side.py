"""The torch peers. Reads one JSON request a line and answers each; imports nothing of ours."""

import functools
import itertools
import json
import math
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence


def version() -> str:
    return torch.__version__


def attention(lengths: list[int], size: int, dtype: str, backward: bool, packed: bool) -> float:
    return _seconds(_attention(tuple(lengths), size, dtype, backward, packed))


@functools.lru_cache(2)
def _attention(
    lengths: tuple[int, ...], size: int, dtype: str, backward: bool, packed: bool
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

    shapes = [(sum(lengths), 8, size)] if packed else [(1, 8, length, size) for length in lengths]
    options = {"dtype": getattr(torch, dtype), "requires_grad": backward}
    calls = [[torch.randn(shape, **options) for _ in range(4)] for shape in shapes]
    return lambda: [one(*tensors) for tensors in calls]


def decode(shape: list[int], heads: int, dtype: str, layers: int, folded: bool) -> float:
    """SDPA for one token a sequence, on caches of `shape`: [sequences, key heads, keys, size].

    If `folded`, the heads that share a key head pose as its tokens, so that it is read once.
    """
    sequences, key_heads, _, size = shape
    rows = (key_heads, heads // key_heads) if folded else (heads, 1)
    query = torch.randn(sequences, *rows, size, dtype=getattr(torch, dtype))
    attend = functools.partial(functional.scaled_dot_product_attention, enable_gqa=not folded)
    caches = _caches(tuple(shape), dtype, layers)
    return _seconds(lambda: [attend(query, *cache) for cache in caches])


@functools.lru_cache(1)
def _caches(shape: tuple[int, ...], dtype: str, layers: int) -> list[list[torch.Tensor]]:
    values = torch.randn(shape).to(getattr(torch, dtype))
    return [[values.clone(), values.clone()] for _ in range(layers)]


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


def grouped_matmul(shape: list[int], dtype: str, product: str) -> float:
    """One of the three products for [experts, rows of each, k, n], with no copy for a transpose."""
    x, weights, d_out, ends = _experts(*shape, dtype)
    operands = {"forward": (x, weights), "d_x": (d_out, weights.mT), "d_weights": (x.T, d_out)}
    return _seconds(lambda: functional.grouped_mm(*operands[product], offs=ends))


@functools.lru_cache(1)
def _experts(experts: int, rows: int, k: int, n: int, dtype: str) -> tuple[torch.Tensor, ...]:
    shapes = (experts * rows, k), (1, k, n), (experts * rows, n)
    x, one, d_out = (torch.randn(shape).to(getattr(torch, dtype)) for shape in shapes)
    return x, one.repeat(experts, 1, 1), d_out, rows * torch.arange(1, experts + 1).int()


@torch.inference_mode()
def perplexity(model: str, paragraphs: list[str], batch_sizes: list[int]) -> dict[str, Any]:
    """transformers in float32, timed with each number of paragraphs in a padded batch."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    encoded = [tokenizer(text, add_special_tokens=False).input_ids for text in paragraphs]
    sequences = sorted((torch.tensor(tokens) for tokens in encoded if len(tokens) > 1), key=len)
    total, speeds = sum(map(len, sequences)), []
    network(sequences[0][None], use_cache=False)
    for size in batch_sizes:
        start, loss = time.perf_counter(), 0.0
        for first in range(0, len(sequences), size):
            # Padding comes last, where causal attention needs no mask for it.
            tokens = pad_sequence(sequences[first : first + size], True, padding_value=-1)
            logits = network(tokens.clamp(min=0), use_cache=False).logits
            for row, targets in zip(logits[:, :-1], tokens[:, 1:], strict=True):
                loss += functional.cross_entropy(
                    row, targets, ignore_index=-1, reduction="sum"
                ).item()
        speeds.append(total / (time.perf_counter() - start))
    return {
        "version": transformers.__version__,
        "predicted_tokens": total - len(sequences),
        "perplexity": math.exp(loss / (total - len(sequences))),
        "tokens_per_second": speeds,
        "peak_memory_bytes": peak_memory(),
    }


def tuning_step(tokens: list[int], offsets: list[int], **setup: Any) -> float:
    """transformers with PEFT, on one packed batch."""
    network, optimizer = _tuned(**setup)
    ids = torch.tensor(tokens)[None]
    positions = torch.cat([torch.arange(b - a) for a, b in itertools.pairwise(offsets)])[None]

    def step() -> None:
        labels = ids.masked_fill(positions == 0, -100)
        network(ids, position_ids=positions, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return _seconds(step)


@functools.lru_cache(1)
def _tuned(model: str, dtype: str, rank: int, remat: bool) -> tuple[Any, Any]:
    """transformers' other way to run experts on a CPU, "eager", is several times slower."""
    import peft
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=getattr(torch, dtype), experts_implementation="grouped_mm"
    )
    if remat:
        network.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(
        r=rank,
        target_modules=[f"{x}_proj" for x in "qkvo"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    network = peft.get_peft_model(network, config).train()
    return network, torch.optim.Adam([x for x in network.parameters() if x.requires_grad], 1e-4)


def peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for request in sys.stdin:
        name, arguments = json.loads(request)
        print(json.dumps(globals()[name](**arguments)), file=answers, flush=True)
