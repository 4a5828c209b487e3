"""What a quantization configuration says that the tensors cannot.

One file may hold several formats, and an expert comes without its name. So a configuration gives
the schemes that may occur, and the tensors choose among them.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxaclnn.core import arguments
from jaxaclnn.errors import invalid, missing, require
from jaxaclnn.moe.checkpoints.grids import Block

GPTQ_FORMATS = "gptq", "gptq_v2"
_HOLDERS = "quantization_config", "text_config", "quantization"  # the last is hf_quant_config's
_MODELOPT_ALGORITHMS = (
    "NVFP4",
    "W4A16_NVFP4",
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "MIXED_PRECISION",
)
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)

Settings = Mapping[str, Any]


class Scheme(NamedTuple):
    element: str  # "int" or "float"
    bits: int
    block: Block | None = None  # None: a scale serves a whole column, or more
    in_activation_order: bool = False
    has_zero_points: bool = False


class Config(NamedTuple):
    method: str
    schemes: tuple[Scheme, ...] = ()
    block_setting: str = "group_size"  # the key to name when no block fits
    gptq_format: str = "gptq"

    def of(self, element: str, bits: int) -> list[Scheme]:
        return [x for x in self.schemes if (x.element, x.bits) == (element, bits)]

    def blocks(self, element: str, bits: int) -> set[Block]:
        return {x.block for x in self.of(element, bits) if x.block}


def parsed(given: Any) -> Config:
    """From the quantization's own settings or a whole model's, as a mapping or an object."""
    expected = (
        "settings with a quant_method, or a model's configuration that holds them; "
        "experts in plain floats need no reader"
    )
    if given is None:
        raise missing("quantization_config", expected)
    settings = next(_quantizations(given), None)
    if settings is None:
        got = f"the keys {list(given)}" if isinstance(given, Mapping) else type(given).__name__
        raise invalid("quantization_config", got, expected)
    return _PARSERS[_option(settings, ("quant_method",), tuple(_PARSERS), "modelopt")](settings)


def group_of(group_size: Any) -> Block | None:
    """-1 stands for one group in all."""
    size = -1 if group_size is None else arguments.static_int("group_size", group_size, -1)
    require(size, "group_size", size, "a number of rows, or -1 for all")
    return None if size == -1 else Block(size)


def _mapping(value: Any) -> Settings:
    value = value.to_dict() if hasattr(value, "to_dict") else value
    return value if isinstance(value, Mapping) else {}


def _quantizations(value: Any) -> Iterator[Settings]:
    settings = _mapping(value)
    if settings.get("quant_method") or settings.get("quant_algo"):
        yield settings
    for key in _HOLDERS:
        if key in settings:
            yield from _quantizations(settings[key])


def _word(value: Any) -> str:
    return str(getattr(value, "value", value))  # transformers' objects hold enums


def _option(settings: Settings, keys: tuple[str, ...], known: tuple[str, ...], usual: str) -> str:
    """A setting that may go by several `keys`, in either case."""
    by_lower_case = {option.lower(): option for option in known}
    stated = {key: _word(settings[key]) for key in keys if settings.get(key) is not None}
    options = {key: by_lower_case.get(word.lower(), word) for key, word in stated.items()}
    for key, option in options.items():
        arguments.one_of(key, option, known)
    require(len(set(options.values())) < 2, keys[0], stated, "them to agree")
    return next(iter(options.values()), usual)


def _block(name: str, sizes: Any) -> Block | None:
    """Configurations give a block's outputs first."""
    if sizes is None:
        return None
    require(isinstance(sizes, list | tuple) and len(sizes) == 2, name, repr(sizes), "two sizes")
    return Block(*(arguments.static_int(name, size, 1) for size in reversed(sizes)))


def _fp8(settings: Settings) -> Config:
    _option(settings, ("fmt",), ("e4m3",), "e4m3")  # bytes would not show another
    block = _block("weight_block_size", settings.get("weight_block_size"))
    return Config("fp8", (Scheme("float", 8, block),), "weight_block_size")


def _modelopt(settings: Settings) -> Config:
    _option(settings, ("quant_algo",), _MODELOPT_ALGORITHMS, "")
    return Config("modelopt", (Scheme("float", 8), *_config_groups(settings)), "config_groups")


def _compressed_tensors(settings: Settings) -> Config:
    _option(settings, ("format",), _COMPRESSED_FORMATS, "")
    transforms = _mapping(_mapping(settings.get("transform_config")).get("config_groups"))
    for transform in transforms.values():
        places = {_word(_mapping(x).get("location")) for x in _mapping(transform).get("apply", ())}
        expected = "only those that are folded into the weights, which are wrong without the others"
        got = "a transform of the activations"
        require(not places & {"input", "output"}, "transform_config", got, expected)
    return Config("compressed-tensors", tuple(_config_groups(settings)), "config_groups")


def _config_groups(settings: Settings) -> Iterator[Scheme]:
    for group in _mapping(settings.get("config_groups")).values():
        if weights := _mapping(_mapping(group).get("weights")):
            block = _block("block_structure", weights.get("block_structure"))
            yield Scheme(
                _word(weights.get("type", "int")),
                arguments.static_int("num_bits", weights.get("num_bits", 8), 1),
                block or group_of(weights.get("group_size")),
                _word(weights.get("actorder")) in ("group", "dynamic", "True"),
                not weights.get("symmetric", True),
            )


def _four_bit_schemes(settings: Settings) -> tuple[Scheme, ...]:
    """GPTQ's or AWQ's. `dynamic` overrides the settings for some modules."""
    overrides = map(_mapping, _mapping(settings.get("dynamic")).values())
    variants = [settings, *({**settings, **override} for override in overrides)]
    schemes = tuple(
        Scheme("int", 4, group_of(x.get("group_size")), bool(x.get("desc_act")))
        for x in variants
        if x.get("bits", 4) == 4
    )
    require(schemes, "bits", settings.get("bits"), "4")
    return schemes


def _gptq(settings: Settings) -> Config:
    gptq_format = _option(settings, ("checkpoint_format", "format"), GPTQ_FORMATS, "gptq")
    return Config("gptq", _four_bit_schemes(settings), gptq_format=gptq_format)


def _awq(settings: Settings) -> Config:
    _option(settings, ("version", "format"), ("gemm",), "gemm")
    return Config("awq", _four_bit_schemes(settings))


_PARSERS: dict[str, Callable[[Settings], Config]] = {
    "mxfp4": lambda settings: Config("mxfp4"),
    "fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
}
