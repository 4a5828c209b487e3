"""What whole calls cost on a GPU beside their kernels: bytes, launches and waits for the host.

The necessary bytes are each argument and each result once, and for a backward pass also what it
has to read again. `python -m benchmarks.static.whole_call_gpu NAME` lists one call's launches.
"""

import argparse
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape

import jaxaclnn
from benchmarks import compilers, timing
from benchmarks.static import traffic

TOP = 8


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    read_again: Any = ()
    donated: tuple[int, ...] = ()


def _halves(*shape: int) -> Shape:
    return Shape(shape, jnp.bfloat16)


def _int4(e: int, k: int, n: int) -> jaxaclnn.Int4Weights:
    return jaxaclnn.Int4Weights(Shape((e, k, n // 8), "i4"), Shape((e, 1, n), "f4"))


def _with_gradients(call: Call, read_again: Any) -> Call:
    """Both passes, by every float argument. The result has the first argument's shape."""

    def both(d_out: jax.Array, *arguments: Any) -> Any:
        out, pull_back = jax.vjp(call.function, *arguments)
        return out, [x for x in pull_back(d_out) if x.dtype != jax.dtypes.float0]

    return Call(both, (call.arguments[0], *call.arguments), read_again)


def attention() -> Call:
    """16,384 tokens in 16 causal sequences, with 32 and 8 heads of 128."""
    query, key = _halves(16384, 32, 128), _halves(16384, 8, 128)
    attend = functools.partial(jaxaclnn.varlen_attention, is_causal=True)
    return Call(attend, (query, key, key, Shape((17,), "i4")))


def attention_training() -> Call:
    call = attention()
    return _with_gradients(call, (*call.arguments[:3], call.arguments[0]))


def layer(tokens: int, e: int = 32, h: int = 7168, inner: int = 2048, kind: Any = _int4) -> Call:
    choices = Shape((tokens, TOP), "i4"), Shape((tokens, TOP), "f4")
    matrices = kind(e, h, 2 * inner), kind(e, inner, h)
    return Call(jaxaclnn.expert_layer, (_halves(tokens, h), *choices, *matrices))


def layer_training() -> Call:
    """OLMoE's layer."""
    call = layer(8192, 64, 2048, 1024, _halves)
    return _with_gradients(call, (call.arguments[0], call.arguments[3:]))


def combined(tokens: int) -> Call:
    def finalize(x: Any, weights: Any, sizes: Any, index: Any, scale: Any, factors: Any) -> Any:
        options = {"num_rows": tokens, "x_scale": scale, "routing_weights": factors}
        return jaxaclnn.grouped_matmul_finalize_routing(x, weights, sizes, index, **options)

    m = tokens * TOP
    by_row = Shape((m,), "i4"), Shape((m,), "f4"), Shape((m,), "f4")
    return Call(
        finalize, (Shape((m, 2048), "i1"), _int4(32, 2048, 7168), Shape((32,), "i4"), *by_row)
    )


def mx_matmul() -> Call:
    operand = jax.eval_shape(jaxaclnn.mx_quantize, _halves(4096, 2048))
    return Call(jaxaclnn.mx_matmul_add, (Shape((2048, 2048), "f4"), operand, operand), (), (0,))


class Case(NamedTuple):
    label: str
    call: Callable[[], Call]
    most_outside: float | None = None  # over the necessary bytes
    most_launches: int | None = None
    most_scratch: float | None = None  # over the result's bytes


CASES = {
    "attention": Case("attention forward", attention, 0.25),
    "attention_training": Case("attention, both passes", attention_training, 0.4),
    "decode": Case("W4A8 layer, 8 tokens", functools.partial(layer, 8), most_launches=12),
    "prefill": Case("W4A8 layer, 2,048 tokens", functools.partial(layer, 2048), 0.5),
    "layer_training": Case("bfloat16 layer, both passes", layer_training, 2),
    "combine": Case("combine of 2,048 tokens", lambda: combined(2048), most_scratch=1.5),
    "long_combine": Case("combine of 16,384 tokens", lambda: combined(16384), most_scratch=1.5),
    "mx_matmul": Case("MX matmul", mx_matmul),
}


class Cost(NamedTuple):
    traffic: traffic.Traffic
    necessary_bytes: int
    result_bytes: int


def cost_of(call: Call, chip: str = "h100") -> Cost:
    def size(arrays: Any) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(arrays))

    lowered = compilers.lower_for(chip, call.function, *call.arguments, donate_argnums=call.donated)
    necessary = size((call.arguments, call.read_again, lowered.out_info))
    return Cost(traffic.of(lowered.compile()), necessary, size(lowered.out_info))


def report(case: Case, chip: str) -> traffic.Traffic:
    moved, necessary, result = cost_of(case.call(), chip)
    kernels = sum(launch.is_kernel for launch in moved.launches)
    print(
        f"  {case.label}: {len(moved.launches)} launches, {kernels} of them kernels; "
        f"{moved.waits} loops and conditionals"
    )
    for label, size, base, most in (
        (
            "bytes outside the kernels, over necessary",
            moved.outside_kernels,
            necessary,
            case.most_outside,
        ),
        ("scratch over the result", moved.scratch_bytes, result, case.most_scratch),
    ):
        timing.line(
            f"  {label}", size / base, f"{size / 1e6:.0f} MB of {base / 1e6:.0f}", most=most
        )
    if case.most_launches:
        label = f"  launches over {case.most_launches}"
        timing.line(label, len(moved.launches) / case.most_launches, "", most=1)
    return moved


def main(chip: str = "h100") -> None:
    timing.heading(f"Whole calls on an {chip.upper()}, counted in the compiled programs")
    for case in CASES.values():
        report(case, chip)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=CASES)
    parser.add_argument("--chip", choices=compilers.GPUS, default="h100")
    options = parser.parse_args()
    for name in options.names:
        for launch in report(CASES[name], options.chip).launches:
            print(f"    {launch.size / 1e6:8.1f} MB  {launch.name}  {launch.origin}")
