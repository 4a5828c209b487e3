"""The instructions that compute. A register is its bits, as a uint64 for each lane of a warp."""

import operator

import ml_dtypes
import numpy as np

LANES = np.arange(32)
TYPES = {
    **{f"{kind}{8 * n}": np.dtype(f"u{n}") for kind in "bu" for n in (1, 2, 4, 8)},
    **{f"s{8 * n}": np.dtype(f"i{n}") for n in (1, 2, 4, 8)},
    "pred": np.dtype(bool),
    "f32": np.dtype("f4"),
    "f16": np.dtype("f2"),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
}
_FORMULAS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "mov": lambda x: x,
    "cvta": lambda x: x,  # all memories share one range of addresses here
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype("f8") * b.astype("f8") + c.astype("f8"),
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "min": np.fmin,
    "max": np.fmax,
    "copysign": lambda sign, x: np.copysign(x, sign),
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def values(bits, kind):
    return bits.astype(f"u{TYPES[kind].itemsize}").view(TYPES[kind])


def bits_of(x, kind):
    """A signed number is extended, as it is in a register that is wider than its type."""
    x = x.astype(TYPES[kind])
    return (x if x.dtype.kind == "i" else x.view(f"u{x.itemsize}")).astype("u8")


def parts(bits, count, width):
    return [bits >> np.uint64(n * width) for n in range(count)]


def joined(pieces, width):
    mask = np.uint64(2**width - 1)
    return sum((x & mask) << np.uint64(n * width) for n, x in enumerate(pieces))


def compute(name, modifiers, *operands):
    """The result of an instruction that concerns each lane alone."""
    kind = modifiers[-1]
    if name == "cvt":
        return _convert(modifiers, *operands)
    if kind.endswith("x2"):
        one, width = [*modifiers[:-1], kind[:-2]], 8 * TYPES[kind[:-2]].itemsize
        halves = zip(*(parts(x, 2, width) for x in operands), strict=True)
        return joined([compute(name, one, *half) for half in halves], width)
    if name == "selp":
        return np.where(operands[2] != 0, *operands[:2])
    numbers = [values(x, kind) for x in operands]
    if name == "setp":
        return _compare(modifiers, *numbers[:2], *operands[2:])
    if name in ("shl", "shr"):  # NumPy too shifts everything out, and does not wrap the count
        shift = np.minimum(values(operands[1], "u32"), 64).astype(TYPES[kind])
        return bits_of(numbers[0] << shift if name == "shl" else numbers[0] >> shift, kind)
    if name == "prmt":
        return _permute(*operands)
    if name == "lop3":
        return _look_up(*operands)
    if name == "bfe":
        above = 8 * TYPES[kind].itemsize - numbers[1] - numbers[2]
        return bits_of(numbers[0] << above >> (above + numbers[1]), kind)
    if "wide" in modifiers:
        product = numbers[0].astype("i8") * numbers[1].astype("i8")
        return sum(operands[2:], product.astype("u8"))
    if "hi" in modifiers:
        a, b = (x.astype(object) for x in numbers)
        return bits_of(a * b >> 8 * TYPES[kind].itemsize, kind)
    formula = getattr(np, f"{name}imum") if "NaN" in modifiers else _FORMULAS[name]
    return bits_of(formula(*numbers), kind)


def _convert(modifiers, *operands):
    target, source = modifiers[-2:]
    if target.endswith("x2"):
        if source.endswith("x2"):
            operands = parts(*operands, 2, 8 * TYPES[source[:-2]].itemsize)[::-1]
        one = [*modifiers[:-2], target[:-2], source.removesuffix("x2")]
        return joined([_convert(one, x) for x in operands[::-1]], 8 * TYPES[target[:-2]].itemsize)
    x = values(*operands, source)
    if modifiers == ["sat", "f32", "f32"]:
        return bits_of(np.clip(np.nan_to_num(x), 0, 1), target)
    assert set(modifiers[:-2]) <= {"rn", "rni", "rzi"}, modifiers
    if modifiers[0] in ("rni", "rzi"):
        x = np.rint(x) if modifiers[0] == "rni" else np.trunc(x)
        if target[0] in "su":
            limits = np.iinfo(TYPES[target])
            x = np.clip(np.nan_to_num(x.astype("f8")), limits.min, limits.max)
    return bits_of(x, target)


def _compare(modifiers, a, b, other=None):
    test, unordered = modifiers[0], (a != a) | (b != b)
    if test in ("nan", "num"):
        result = unordered == (test == "nan")
    else:
        result = np.where(unordered, test.endswith("u"), getattr(operator, test[:2])(a, b))
    return (result if other is None else _FORMULAS[modifiers[1]](result, other != 0)).astype("u8")


def _look_up(a, b, c, table):
    """Each bit of the result is the entry of `table` that the operands' bits number."""
    entries = zip(*(parts(x, 32, 1) for x in (a, b, c)), strict=True)
    return joined([table >> (4 * (x & 1) + 2 * (y & 1) + (z & 1)) for x, y, z in entries], 1)


def _permute(low, high, selectors):
    pool, chosen = joined([low, high], 32), []
    for selector in parts(selectors, 4, 4):
        byte = pool >> (selector & 7) * 8 & 255
        chosen.append(np.where(selector & 8, (byte >> 7) * 255, byte))
    return joined(chosen, 8)


def mma(modifiers, lhs, rhs, total):
    """Each register is a tile of 8 rows, of which four neighbouring lanes hold one."""

    def tile(bits, kind):
        return bits.astype("u4").view(TYPES[kind]).astype("f8").reshape(8, -1)

    sums, left, right = modifiers[-4:-1]
    a, b = [tile(x, left) for x in lhs], [tile(x, right) for x in rhs]
    product = np.block([[a[0], a[2]], [a[1], a[3]]]) @ np.hstack(b).T
    terms = (product[8 * row : 8 * row + 8, column::2] for row in (0, 1) for column in (0, 1))
    return [bits_of(values(c, sums) + x.ravel(), sums) for c, x in zip(total, terms, strict=True)]


def matrices(rows, count, transposed):
    """`ldmatrix`'s registers, from the 16 bytes at each lane's address."""
    tiles = rows.view("u2").reshape(-1, 8, 8)[:count]
    return [(x.T if transposed else x).ravel().view("u4").astype("u8") for x in tiles]
