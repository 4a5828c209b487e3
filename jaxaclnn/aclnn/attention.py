"""aclnnFlashAttentionVarLenScoreV2 and aclnnFlashAttentionUnpaddingScoreGradV2."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaclnn.aclnn import real_shift as shifts
from jaxaclnn.aclnn import strict as page
from jaxaclnn.aclnn import unread
from jaxaclnn.aclnn.sparse_modes import Mode, visibility
from jaxaclnn.attention import backends, checks, vjp
from jaxaclnn.attention.ascend.options import is_one_call
from jaxaclnn.attention.description import with_spare_sequences
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import INT32_MAX, ArrayInput
from jaxaclnn.core.export import names_symbolic_sizes, serializable
from jaxaclnn.core.numerics import ceil_div, segment_of_rows
from jaxaclnn.dispatch import Request
from jaxaclnn.errors import missing, require
from jaxaclnn.vendor import limits, statistics
from jaxaclnn.vendor.advice import advice
from jaxaclnn.vendor.lengths import Sequences


@serializable
class AttentionScore(NamedTuple):
    """The forward operator's outputs, in CANN's order."""

    softmax_max: jax.Array
    softmax_sum: jax.Array
    softmax_out: jax.Array
    attention_out: jax.Array


@serializable
class AttentionGradients(NamedTuple):
    """The backward operator's outputs, in CANN's order."""

    dq: jax.Array
    dk: jax.Array
    dv: jax.Array
    dpse: jax.Array


@names_symbolic_sizes
def flash_attention_varlen_score_v2(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    *,
    real_shift: ArrayInput | None = None,
    drop_mask: ArrayInput | None = None,
    padding_mask: Any = None,
    atten_mask: ArrayInput | None = None,
    prefix: ArrayInput | None = None,
    actual_seq_qlen: ArrayInput,
    actual_seq_kvlen: ArrayInput,
    q_start_idx: ArrayInput | None = None,
    kv_start_idx: ArrayInput | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tokens: int = INT32_MAX,
    next_tokens: int = INT32_MAX,
    head_num: int | None = None,
    input_layout: str = "TND",
    inner_precise: int = 0,
    sparse_mode: int = 0,
    pse_type: int = 1,
    softmax_layout: str = "",
    strict: bool = False,
    implementation: backends.Implementation = None,
) -> AttentionScore:
    """Packed attention with CANN's arguments and conventions, on `varlen_attention`'s back ends.

    With x = query[i] . key[j], the score is, by `pse_type`:

        0: scale * x + bias        2: slope * -dist + scale * x
        1: scale * (x + bias)      3: slope * -sqrt(dist) + scale * x

    where dist = |i + q_start_idx - j - kv_start_idx|. Arrays and lists may be traced; scalars are
    static. `attention_out` is differentiable by query, key, value and `real_shift`. Rows past the
    last sequence give zeros. An argument that CANN accepts but ignores draws a warning.
    docs/aclnn.md has the sparse modes and every accepted shape.

    Args:
        query: [Tq, N, D] in float16, bfloat16 or float32.
        key: [Tkv, Nkv, D] of the same type.
        value: [Tkv, Nkv, Dv] of the same type, with Dv <= D.
        real_shift: the bias in query's type, or float32 slopes for `pse_type` 2 and 3.
        drop_mask: uint8 bits, 1 = keep; see `pack_drop_mask`. Required if `keep_prob` < 1.
        padding_mask: never read, as in CANN.
        atten_mask: bool or uint8, 1 = hidden. Required in sparse modes 2 to 8. Without it, modes 0
            and 1 see every pair.
        prefix: [B] lengths, for sparse modes 5 and 6.
        actual_seq_qlen: [B] running totals with no leading 0; they may end in zeros.
        actual_seq_kvlen: the same for keys.
        q_start_idx: a list whose first entry shifts dist, like `kv_start_idx`.
        scale_value: 1 by default, not 1 / sqrt(D).
        keep_prob: in (0, 1]; kept weights are divided by it.
        pre_tokens: the band of sparse modes 0, 4, 7 and 8, with `next_tokens`.
        head_num: N, if given.
        input_layout: "TND".
        inner_precise: 0, 1 or 2, all alike: a row that sees no key always gives zeros.
        sparse_mode: 0 to 8.
        softmax_layout: "TND" stores the statistics token by token instead of in CANN's order.
        strict: also refuse the sizes and forms that CANN's operator page rules out.
        implementation: as in `varlen_attention`.

    Returns:
        `softmax_max` and `softmax_sum`, float32 [Tq, N, 8] in CANN's memory order (see
        `statistics_to_token_major`); the empty placeholder `softmax_out`; and `attention_out`
        [Tq, N, Dv].

    Examples:
        >>> q, v = jnp.zeros((3, 1, 1)), jnp.array([2.0, 4.0, 9.0]).reshape(3, 1, 1)
        >>> aclnn.flash_attention_varlen_score_v2(
        ...     q, q, v, actual_seq_qlen=[2, 3], actual_seq_kvlen=[2, 3],
        ...     atten_mask=aclnn.triangle_mask(), sparse_mode=2,
        ... ).attention_out.ravel().tolist()
        [2.0, 3.0, 9.0]
    """
    problem, operands = _describe(**locals())
    request = backends.request("flash_attention_varlen_score_v2", implementation)
    return _score(request, softmax_layout == "TND", problem, operands)


@names_symbolic_sizes
def flash_attention_unpadding_score_grad_v2(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    dy: ArrayInput,
    *,
    softmax_max: ArrayInput,
    softmax_sum: ArrayInput,
    attention_in: ArrayInput,
    softmax_in: Any = None,
    real_shift: ArrayInput | None = None,
    drop_mask: ArrayInput | None = None,
    padding_mask: Any = None,
    atten_mask: ArrayInput | None = None,
    prefix: ArrayInput | None = None,
    actual_seq_qlen: ArrayInput,
    actual_seq_kvlen: ArrayInput,
    q_start_idx: ArrayInput | None = None,
    kv_start_idx: ArrayInput | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tokens: int = INT32_MAX,
    next_tokens: int = INT32_MAX,
    head_num: int | None = None,
    input_layout: str = "TND",
    inner_precise: int = 0,
    sparse_mode: int = 0,
    pse_type: int = 1,
    softmax_layout: str = "",
    strict: bool = False,
    implementation: backends.Implementation = None,
) -> AttentionGradients:
    """The explicit backward pass of `flash_attention_varlen_score_v2`, whose arguments it repeats.

        P  = exp(score - softmax_max) / softmax_sum        F = keep / keep_prob
        dS = P * (dy @ value.T * F - rowsum(dy * attention_in))
        dq = scale * dS @ key      dk = scale * dS.T @ query      dv = (P * F).T @ dy

    Args:
        dy: [Tq, N, Dv] in query's type.
        softmax_max: as the forward call returned it, like `softmax_sum`.
        attention_in: the forward call's `attention_out`.
        softmax_in: its empty `softmax_out`; never read.

    Returns:
        dq, dk and dv, shaped and typed like their inputs, with zeros on spare rows. `dpse` is
        reserved in CANN and holds zeros; `jax.grad` of the forward call gives the true one.
    """
    problem, operands = _describe(**locals())
    tokens, heads, _ = operands.query.shape

    def like_output(name: str, rows: Any) -> jax.Array:
        rows = arguments.array(name, rows, (operands.query.dtype,))
        arguments.shape(name, rows, tokens=tokens, heads=heads, head_size=operands.value.shape[2])
        return rows

    d_out, out = like_output("dy", dy), like_output("attention_in", attention_in)
    row_max, row_sum = _load_statistics(
        statistics.checked("softmax_max", softmax_max, tokens, heads),
        statistics.checked("softmax_sum", softmax_sum, tokens, heads),
        problem.query_offsets,
        softmax_layout == "TND",
    )
    request = backends.request("flash_attention_unpadding_score_grad_v2", implementation)
    grads = vjp.gradients(request, problem, operands, Result(out, row_max, row_sum), d_out)
    if real_shift is None:
        d_pse = jnp.zeros(0, out.dtype)
    else:
        shape = arguments.raw_array("real_shift", real_shift).shape
        d_pse = jnp.zeros(shape, out.dtype if operands.slopes is None else jnp.float32)
    return AttentionGradients(grads.query, grads.key, grads.value, d_pse)


def _describe(**given: Any) -> tuple[Problem, Operands]:
    """Checks the arguments that both operators have, and translates them."""
    query, key, value = checks.query_key_value(given["query"], given["key"], given["value"])
    _, heads, depth = query.shape
    require(value.shape[2] <= depth, "value", f"Dv = {value.shape[2]}", f"at most D = {depth}")
    if given["input_layout"] is None:
        raise missing("input_layout", '"TND"')
    with advice("the sequences lie end to end in [tokens, heads, head size]"):
        arguments.one_of("input_layout", given["input_layout"], ("TND",))
    arguments.one_of("softmax_layout", given["softmax_layout"], ("", "TND"))
    if given["head_num"] is not None:
        head_num = arguments.static_int("head_num", given["head_num"])
        require(head_num == heads, "head_num", head_num, f"query's {heads} heads")
    arguments.static_int("inner_precise", given["inner_precise"], 0, 2)
    sparse_mode = arguments.static_int("sparse_mode", given["sparse_mode"], 0, 8)
    pse_type = arguments.static_int("pse_type", given["pse_type"], 0, 3)
    scale = arguments.static_float("scale_value", given["scale_value"])

    ends = given["actual_seq_qlen"], given["actual_seq_kvlen"]
    sequences = Sequences.parse(*ends, len(query), len(key))
    if strict := arguments.static_bool("strict", given["strict"]):
        limits.attention(query.shape, len(key), sequences.count, given["prefix"] is not None)
    mode = Mode.parse(sparse_mode, given["atten_mask"], given["pre_tokens"], given["next_tokens"])
    fields = visibility(mode, given["atten_mask"], given["prefix"], sequences, query, key)
    fields |= _dropout(given["drop_mask"], given["keep_prob"], sequences, heads)

    operands, shift = Operands(query, key, value), given["real_shift"]
    if shift is None:
        require(pse_type == 1, "pse_type", pse_type, "a real_shift with any type but 1")
    else:
        require(sparse_mode != 7, "real_shift", "an array", "None in sparse mode 7")
        sequences.demand("real_shift", "an array", sequences.queries > 0, "None if some Sq is 0")
        if pse_type in (2, 3):
            operands = operands._replace(slopes=shifts.slopes(shift, sequences, heads))
            starts = given["q_start_idx"], given["kv_start_idx"]
            fields["alibi_shift"] = shifts.start_shift(*starts, mode, sequences)
            fields["alibi_root"] = pse_type == 3
        else:
            bias, layout = shifts.bias(shift, mode, sequences, query, key)
            operands = operands._replace(bias=bias)
            fields |= layout | {"bias_scale": scale if pse_type == 1 else 1.0}
    offsets = sequences.query_offsets, sequences.key_offsets
    problem = Problem(*offsets, scale, shares_statistics=True, **fields)
    if strict:
        page.check(problem, operands, given["atten_mask"], mode, sequences)
    for name, reason in unread.in_attention(given, mode, sequences, (len(query), len(key))):
        unread.warn(name, reason, depth=2)
    problem = dataclasses.replace(problem, query_offsets=sequences.checked_offsets)
    # CANN takes some forms for the whole batch at once, and then with no empty sequence.
    return (
        (problem, operands)
        if is_one_call(problem, operands)
        else with_spare_sequences(problem, operands)
    )


def _dropout(drop_mask: Any, keep_prob: Any, sequences: Sequences, heads: int) -> dict[str, Any]:
    keep_prob = arguments.static_float("keep_prob", keep_prob)
    require(0 < keep_prob <= 1, "keep_prob", keep_prob, "a number in (0, 1]")
    if drop_mask is None:
        if keep_prob < 1:
            cures = "bits from pack_drop_mask, as none are drawn here; or else keep_prob=1"
            raise missing("drop_mask", f"{cures}, for no dropout")
        return {}
    with advice("eight pairs to a byte, as pack_drop_mask packs them"):
        bits = arguments.array("drop_mask", drop_mask, (jnp.uint8,))
        arguments.shape("drop_mask", bits, bytes=None)
    got = f"{bits.size} bytes"
    require(bits.size <= INT32_MAX, "drop_mask", got, "fewer than 2^31")
    expected = "a bit for each of the N * sum(Sq * Skv) pairs"
    if sequences.known:
        needed = ceil_div(heads * sequences.pairs(), 8)
        require(bits.size >= needed, "drop_mask", got, f"at least {needed}: {expected}")
    else:
        sequences.demand(
            "drop_mask", got, sequences.pairs_at_most(8 * bits.size // heads), expected
        )
    return {"keep_bits": bits, "keep_probability": keep_prob}


@jax.jit(static_argnums=(0, 1))
def _score(
    request: Request, token_major: bool, problem: Problem, operands: Operands
) -> AttentionScore:
    result, _ = vjp.attention(request, problem, operands)
    offsets = problem.query_offsets, problem.key_offsets
    stored = _store_statistics(result.row_max, result.row_sum, *offsets, token_major)
    return AttentionScore(stored[0], stored[1], jnp.zeros(0, result.out.dtype), result.out)


def _store_statistics(
    row_max: jax.Array,
    row_sum: jax.Array,
    query_offsets: jax.Array,
    key_offsets: jax.Array,
    token_major: bool,
) -> list[jax.Array]:
    """A row that sees none of its keys is marked; one that has no keys, or is spare, gets zeros."""
    keys = jnp.pad(jnp.diff(key_offsets), (0, 1))[segment_of_rows(query_offsets, len(row_max))]
    mark = jnp.where(keys > 0, statistics.EMPTY_ROW, 0)[:, None]
    plain = jnp.where(row_sum == 0, 0 - mark, row_max), jnp.where(row_sum == 0, mark, row_sum)
    if token_major:
        return [statistics.in_lanes(x) for x in plain]
    return [statistics.to_vendor_order(x, query_offsets) for x in plain]


@jax.jit(static_argnums=3)
def _load_statistics(
    softmax_max: jax.Array, softmax_sum: jax.Array, query_offsets: jax.Array, token_major: bool
) -> tuple[jax.Array, jax.Array]:
    row_max, row_sum = (
        x[..., 0] if token_major else statistics.from_vendor_order(x, query_offsets)
        for x in (softmax_max, softmax_sum)
    )
    empty = (row_sum == 0) | (row_sum == statistics.EMPTY_ROW)
    return jnp.where(empty, -jnp.inf, row_max), jnp.where(empty, 0, row_sum)
