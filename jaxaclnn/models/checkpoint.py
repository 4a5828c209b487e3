"""Finds a checkpoint in Hugging Face's format, in a folder or on the hub, with its settings."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

from jaxaclnn.errors import AclnnError
from jaxaclnn.models import families, hub, tensors
from jaxaclnn.models.files import ModelError, read_json
from jaxaclnn.models.model import Config
from jaxaclnn.models.settings import Family, Settings
from jaxaclnn.moe.checkpoints.config import parsed

CONFIG, ADAPTER = "config.json", "adapter_config.json"
_GENERATION, _MODELOPT = "generation_config.json", "hf_quant_config.json"
_SPARE = "num_nextn_predict_layers"
# What changes transformers' choice of a token, by the value that changes nothing. The caller
# decides the sampling and the length.
_RULES: dict[Any, str] = {
    1: "num_beams repetition_penalty encoder_repetition_penalty guidance_scale",
    0: "no_repeat_ngram_size encoder_no_repeat_ngram_size min_length min_new_tokens penalty_alpha "
    "token_healing",
    (): "bad_words_ids force_words_ids suppress_tokens begin_suppress_tokens stop_strings "
    "sequence_bias constraints",
    None: "dola_layers forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty "
    "watermarking_config",
}


class Checkpoint(NamedTuple):
    folder: Path
    family: Family
    config: Config
    quantization: Any  # as `from_checkpoint` takes it, or None
    spare_layers: int  # after the model's own, for predicting further tokens


def local_folder(name: str, revision: str | None) -> Path | None:
    """None for a name on the hub."""
    folder = Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        if revision is not None:
            raise ModelError(f"{name} is a folder, which has no revisions: leave the revision out")
        return folder
    if os.path.exists(folder) or folder.is_absolute() or name.startswith((".", "~")):
        raise ModelError(f"{name} is not a folder: give a checkpoint's, or its name on the hub")
    return None


def find(name: str, revision: str | None = None) -> Checkpoint:
    """No weights are downloaded for a model whose settings cannot be run."""
    if folder := local_folder(name, revision):
        found = _read(name, folder)
        if not tensors.files(folder):
            raise tensors.none_among(name, (path.name for path in folder.iterdir()))
        return found
    hub.file(name, CONFIG, revision)
    settings = [CONFIG, _MODELOPT, ADAPTER, _GENERATION]
    _read(name, hub.folder(name, settings, revision))
    folder = hub.folder(name, [*settings, tensors.INDEX, tensors.FILES], revision, bar=True)
    # Asking for what is absent shows whether the hub lacks it, or only the cache.
    if not (weights := tensors.files(folder)):
        raise tensors.none_among(name, hub.file_names(name, revision))
    for path in weights:
        if not os.path.exists(path):
            hub.file(name, path.name, revision)
    return _read(name, folder)


def _read(name: str, folder: Path) -> Checkpoint:
    if not os.path.isfile(folder / CONFIG):
        raise ModelError(f"{name} has no readable {CONFIG}: give the folder of a whole checkpoint")
    if (folder / ADAPTER).exists():
        raise ModelError(
            f"{name} has an adapter among its weights: move {ADAPTER} and the adapter's tensors "
            "to a folder of their own, and load them from there"
        )
    entries = read_json(folder / CONFIG)
    family, config = families.read(folder / CONFIG, entries)
    quantization = entries.get("quantization_config") or None
    if quantization is None and (folder / _MODELOPT).exists():
        quantization = read_json(folder / _MODELOPT)
    try:
        if quantization is not None:
            parsed(quantization)
    except (AclnnError, TypeError) as error:
        raise ModelError(f"{name} has a quantization that is not read: {error.args[0]}") from None
    try:
        config = dataclasses.replace(config, end_tokens=_end_tokens(folder))
    except ModelError as error:  # which does not matter to scoring and tuning
        config = dataclasses.replace(config, generation_refusal=str(error))
    settings = Settings(folder / CONFIG, family.defaults | entries)
    spare = settings.size(_SPARE) if settings.get(_SPARE) else 0
    return Checkpoint(folder, family, config, quantization, spare)


def _end_tokens(folder: Path) -> frozenset[int]:
    """Those that end a completion. It refuses other rules of decoding."""
    path = folder / (_GENERATION if (folder / _GENERATION).exists() else CONFIG)
    settings = Settings(path, read_json(path))
    for neutral, names in _RULES.items():
        for name in names.split():
            if settings.get(name) not in (None, [] if neutral == () else neutral):
                raise ModelError(
                    f"{path} sets {name}, which is not applied: remove it to generate without"
                )
    return settings.integers("eos_token_id")
