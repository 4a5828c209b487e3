"""The families of models, and what they all read alike."""

from pathlib import Path
from typing import Any

from jaxaclnn.models import rotary
from jaxaclnn.models.families import deepseek_v3, gpt_oss, granite, mixtral, olmoe, qwen3
from jaxaclnn.models.files import FETCH_AGAIN, ModelError
from jaxaclnn.models.model import Config
from jaxaclnn.models.settings import Family, Settings

FAMILIES = {
    "granitemoe": granite.FAMILY,
    "mixtral": mixtral.FAMILY,
    "olmoe": olmoe.FAMILY,
    "qwen3_moe": qwen3.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "deepseek_v3": deepseek_v3.FAMILY,
}
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0}
_MOST_LAYERS = 4096  # so that a damaged file cannot ask for a huge tuple
# Whatever the family, these change transformers' model.
_UNSUPPORTED = (
    "attention_chunk_size",
    "kv_sharing_modes",
    "per_layer_config",
    "transformers_weights",
    "configuration_files",
)


def read(path: Path, entries: dict[str, Any]) -> tuple[Family, Config]:
    """From the `entries` of config.json."""
    Settings(path, entries).only("model_type", *FAMILIES)
    family = FAMILIES[entries["model_type"]]
    given = {x: value for x, value in entries.items() if (x, value) != ("rope_parameters", None)}
    settings = Settings(path, _DEFAULTS | family.defaults | given)
    settings.only("hidden_act", "silu", "swish", None)
    settings.only("is_causal", True, None)
    for name in _UNSUPPORTED:
        settings.only(name, None, {})
    config = family.config(settings, _common(settings))
    _check(settings, config)
    return family, config


def _common(settings: Settings) -> dict[str, Any]:
    hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    head_size = settings.size_or("head_dim", max(hidden // heads, 1))
    return {
        "vocabulary": settings.size("vocab_size"),
        "context": settings.size("max_position_embeddings"),
        "hidden_size": hidden,
        "windows": (0,) * settings.size("num_hidden_layers", most=_MOST_LAYERS),
        "heads": heads,
        "key_heads": settings.size_or("num_key_value_heads", heads),
        "head_size": head_size,
        "attention_scale": head_size**-0.5,
        "rotary": rotary.read(settings, head_size),
        "norm_epsilon": settings.number("rms_norm_eps"),
        "tied": settings.flag("tie_word_embeddings"),
        "attention_bias": settings.flag("attention_bias"),
    }


def _check(settings: Settings, config: Config) -> None:
    router, kinds = config.router, settings.get("layer_types")
    for kind, window in zip(kinds if isinstance(kinds, list) else (), config.windows, strict=False):
        own = ("sliding_attention",) if window else ("full_attention", "attention")
        Settings(settings.path, {"layer_types": kind}).only("layer_types", *own)
    rotated_size = config.latent.rotated_size if config.latent else config.head_size
    for holds, fault in (
        (rotated_size % 2 == 0, "no even head size"),
        (config.heads % config.key_heads == 0, "key heads that do not divide the heads"),
        (config.experts % router.groups == 0, "groups that do not divide the experts"),
        (router.top_groups <= router.groups, "more groups a token than in all"),
        (
            router.k <= config.experts // router.groups * router.top_groups,
            "more experts a token than it can choose from",
        ),
    ):
        if not holds:
            raise ModelError(f"{settings.path} has {fault}: {FETCH_AGAIN}")
