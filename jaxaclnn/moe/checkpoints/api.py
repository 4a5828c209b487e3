"""The public readers. Each takes one mapping an expert, from a name's last part to its tensor."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from jaxaclnn.core import arguments
from jaxaclnn.errors import missing, require
from jaxaclnn.moe.checkpoints import config, formats, integers, modelslim
from jaxaclnn.moe.checkpoints.grids import Block
from jaxaclnn.moe.checkpoints.stacking import Expert, stacked
from jaxaclnn.moe.checkpoints.tensors import Tensors
from jaxaclnn.moe.weights import Fp4Weights, Fp8Weights, Int4Weights, Int8Weights

Experts = Iterable[Mapping[str, Any]]


def from_checkpoint(
    experts: Experts, quantization_config: Any
) -> Int4Weights | Int8Weights | Fp4Weights | Fp8Weights:
    """Reads one matrix of each expert, as a quantized checkpoint stores it, as weights [e, k, n].

    They have the checkpoint's own values and stay packed: `Fp4Weights` for MXFP4 and NVFP4,
    `Fp8Weights` for FP8, `Int4Weights` for GPTQ, AWQ and compressed-tensors' int4, and
    `Int8Weights` for its int8. The tensors tell the format, so one file may mix several. Call it
    once, outside `jit`.

    Args:
        experts: for each, a mapping from the last part of a tensor's name, such as `weight_scale`,
            to a NumPy, JAX or torch array; gpt-oss's keys are `blocks` and `scales`. FP8 and E8M0
            may come as their bits, in uint8. An iterator is read one expert at a time.
            `input_scale` and `input_global_scale` are dropped, and so is a `bias` of zeros.
        quantization_config: the entry of that name in `config.json`, the whole file's dictionary,
            ModelOpt's `hf_quant_config.json`, or transformers' object for either of the first two.

    Raises:
        AclnnError: for a format, a setting or a tensor that it does not know, with its name.

    Examples:
        >>> expert = {
        ...     "weight": jnp.array([[1.0, -2.0]], jnp.float8_e4m3fn),
        ...     "weight_scale_inv": jnp.array([[0.5]]),
        ... }
        >>> config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        >>> jaxaclnn.from_checkpoint([expert], config).dequantize().tolist()
        [[[0.5], [-1.0]]]
    """
    settings = config.parsed(quantization_config)
    return stacked(experts, lambda tensors: formats.read(tensors, settings))


def from_compressed_tensors(experts: Experts, *, group_size: int | None = None) -> Int4Weights:
    """Reads compressed-tensors' 4-bit "pack-quantized" format, symmetric or not.

    It gives `Int4Weights` [e, k, n] with the same values. Call it once, outside `jit`.
    `from_checkpoint` reads this format and others, given the checkpoint's configuration.

    Args:
        experts: for each, `weight_packed`, `weight_scale` and `weight_shape`, and if present
            `weight_zero_point` and `weight_g_idx`.
        group_size: from the checkpoint's configuration. Needed only if it is not a power of two
            that divides k, because shapes cannot then rule out a short last group.
    """
    return _int4(experts, "pack-quantized", lambda x: integers.pack_quantized(x, (4,)), group_size)


def from_gptq(
    experts: Experts,
    *,
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None,
    group_size: int | None = None,
) -> Int4Weights:
    """Reads 4-bit GPTQ weights. Those quantized in activation order (`desc_act`) are refused.

    It gives `Int4Weights` [e, k, n] with the same values. Call it once, outside `jit`.

    Args:
        experts: for each, `qweight`, `qzeros` and `scales`, and if present `g_idx`.
        checkpoint_format: required. The configuration's `checkpoint_format` or `format`, and
            "gptq" if it has neither. "gptq" stores each zero point less 1 and "gptq_v2" does not;
            the tensors cannot tell which.
        group_size: as in `from_compressed_tensors`.
    """
    if checkpoint_format is None:
        raise missing(
            "checkpoint_format",
            "'gptq' or 'gptq_v2', whose zero points are a step apart: the quantization "
            "configuration's checkpoint_format or format, and 'gptq' only if it has neither; "
            "from_checkpoint finds it there",
        )
    arguments.one_of("checkpoint_format", checkpoint_format, config.GPTQ_FORMATS)
    return _int4(experts, "GPTQ or AWQ", lambda x: integers.gptq(x, checkpoint_format), group_size)


def from_awq(experts: Experts, *, group_size: int | None = None) -> Int4Weights:
    """Reads 4-bit AWQ weights in the GEMM layout.

    It gives `Int4Weights` [e, k, n] with the same values. Call it once, outside `jit`.

    Args:
        experts: for each, `qweight`, `qzeros` and `scales`.
        group_size: as in `from_compressed_tensors`.
    """
    return _int4(experts, "GPTQ or AWQ", integers.awq, group_size)


def from_vllm_ascend(experts: Experts, *, group_size: int | None = None) -> Int4Weights:
    """Reads the W4A8 weights that ModelSlim writes for vllm-ascend, two to a byte or one.

    It gives `Int4Weights` [e, k, n] with the same values. Call it once, outside `jit`.

    Args:
        experts: for each, `weight` and `weight_scale`, and if grouped `weight_scale_second`.
            `weight_offset` and `weight_offset_second` must be zeros. `scale_bias` must be zeros
            or sum to the compensation bias, which `aclnn.compensation_bias` computes again.
        group_size: as in `from_compressed_tensors`.
    """
    return _int4(experts, "int8", modelslim.w4a8, group_size)


def _int4(
    experts: Experts,
    own: formats.Format,
    read: Callable[[Tensors], integers.Integers],
    group_size: Any,
) -> Int4Weights:
    def read_one(tensors: Tensors) -> Expert:
        found = formats.format_of(tensors)
        expected = "this function's format of 4-bit integers; from_checkpoint reads the others"
        require(found in (own, None), "experts", f"{found} weights", expected)
        matrix = read(tensors)
        return matrix.expert(_block(matrix, group_size))

    return stacked(experts, read_one)


def _block(matrix: integers.Integers, group_size: Any) -> Block:
    """With no configuration, only equal groups of a power of two go without saying."""
    k, groups = matrix.k, len(matrix.scale)
    by_column = matrix.scale.size == 1 or matrix.scale.shape[1] == matrix.n
    expected = f"a row for each of n = {matrix.n} outputs; from_checkpoint reads blocks"
    require(by_column, "weight_scale", f"shape {matrix.scale.T.shape}", expected)
    if group_size is None:
        size = k // groups
        is_plain = size * groups == k and size & (size - 1) == 0
        return matrix.block([Block(size)] if is_plain else [], "group_size")
    stated = config.group_of(group_size) or Block(k)
    block = matrix.block([stated], "group_size")
    got = f"{group_size} for {groups} scale groups over k = {k}"
    require(block.rows == min(stated.rows, k), "group_size", got, f"{block.rows}")
    return block
