"""Loads a Granite MoE checkpoint in Hugging Face's format, from the hub or from a folder."""

import contextlib
import dataclasses
import functools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import safetensors
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import logging as hub_logging
from tokenizers import Tokenizer
from tqdm import tqdm

from jaxaclnn.demo import DemoError, memory, text
from jaxaclnn.demo.model import Config, Layer, Params

EXAMPLE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_ADVICE = f"give --model a Granite MoE checkpoint, such as {EXAMPLE}"
_INDEX = "model.safetensors.index.json"
_FLOATS = ("F16", "BF16", "F32", "F64")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Config
    tied: bool  # the embedding is also the output head
    end_tokens: frozenset[int]


def find(name: str) -> Checkpoint:
    """The checkpoint in folder `name`, or else the hub's, downloaded if its architecture fits."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return Checkpoint(folder, *_read_config(name, folder / "config.json"))
    if folder.exists() or folder.is_absolute() or name.startswith("."):
        raise DemoError(f"{name} is not a folder: {_ADVICE}")
    with _hub_failures(name):
        config = _read_config(name, Path(huggingface_hub.hf_hub_download(name, "config.json")))
        files = ["config.json", "tokenizer.json", _INDEX, "model*.safetensors"]
        return Checkpoint(
            Path(huggingface_hub.snapshot_download(name, allow_patterns=files)), *config
        )


def tokenizer(checkpoint: Checkpoint) -> text.Tokenizer:
    """It adds no special tokens, and leaves them out of the text."""
    path = checkpoint.folder / "tokenizer.json"
    try:
        loaded: Any = Tokenizer.from_file(str(path))
        if hasattr(loaded, "compile"):  # since tokenizers 1.0
            loaded.padding = loaded.truncation = None
            loaded = loaded.compile()
        else:
            loaded.no_padding()
            loaded.no_truncation()
    except Exception:  # older versions raise no narrower type
        raise DemoError(f"{path} is missing or damaged: fetch the checkpoint again") from None

    def encode(words: str) -> list[int]:
        try:
            return loaded.encode(words, add_special_tokens=False).ids
        except Exception as error:
            cause = " ".join(str(error).split())
            raise DemoError(f"{path} cannot encode the text: {cause}") from None

    return text.Tokenizer(encode, loaded.decode, checkpoint.end_tokens)


def load(checkpoint: Checkpoint) -> Params:
    """Experts keep their stored type, which the matmul widens exactly; the rest is float32."""
    config, homes = checkpoint.config, _homes(checkpoint.folder)
    _require_all_layers(homes, config)
    needed = sum(path.stat().st_size for path in set(homes.values()) if path.exists())
    memory.require_room(needed, "the weights take", "use a smaller model")
    read = functools.partial(_read_tensor, checkpoint.folder, homes)
    hidden, inner, experts = config.hidden_size, config.intermediate_size, config.num_local_experts
    key_width = config.num_key_value_heads * config.head_size

    def dense(name: str, *shape: int) -> jax.Array:
        return jnp.asarray(read(name, shape), jnp.float32)

    def layer(number: int) -> Layer:
        at = f"model.layers.{number}"
        attention, moe = f"{at}.self_attn", f"{at}.block_sparse_moe"
        widths = {"q": hidden, "k": key_width, "v": key_width}
        qkv = [dense(f"{attention}.{x}_proj", width, hidden) for x, width in widths.items()]
        return Layer(
            attention_norm=dense(f"{at}.input_layernorm", hidden),
            qkv=jnp.concatenate(qkv).T,
            out=dense(f"{attention}.o_proj", hidden, hidden).T,
            expert_norm=dense(f"{at}.post_attention_layernorm", hidden),
            router=dense(f"{moe}.router.layer", experts, hidden).T,
            up=read(f"{moe}.input_linear", (experts, 2 * inner, hidden)).mT,
            down=read(f"{moe}.output_linear", (experts, hidden, inner)).mT,
        )

    embedding = dense("model.embed_tokens", config.vocab_size, hidden)
    head = None if checkpoint.tied else dense("lm_head", config.vocab_size, hidden)
    with tqdm(range(config.num_hidden_layers), "loading", unit="layer") as numbers:
        layers = [jax.block_until_ready(layer(number)) for number in numbers]
    return Params(embedding, layers, dense("model.norm", hidden), head)


def _read_config(name: str, path: Path) -> tuple[Config, bool, frozenset[int]]:
    try:
        stored = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise DemoError(f"{name} has no readable config.json: {_ADVICE}") from None
    rope = stored.get("rope_parameters") or stored.get("rope_scaling") or {}
    if not isinstance(rope, dict):
        raise DemoError(f"{path} has no valid rope_parameters: fetch the checkpoint again")
    for setting, value, supported in (
        ("model_type", stored.get("model_type"), "granitemoe"),
        ("hidden_act", stored.get("hidden_act", "silu"), "silu"),
        ("attention_bias", stored.get("attention_bias", False), False),
        ("rope_type", rope.get("rope_type", rope.get("type", "default")), "default"),
        ("quantization_config", "present" if stored.get("quantization_config") else None, None),
    ):
        if value != supported:
            raise DemoError(f"{name} has {setting} {value!r}, not {supported!r}: {_ADVICE}")
    given = {key: value for key, value in (stored | rope).items() if value is not None}
    given.setdefault("num_key_value_heads", given.get("num_attention_heads"))
    values: dict[str, Any] = {}
    for field in dataclasses.fields(Config):
        value = values[field.name] = given.get(field.name, field.default)
        kinds = (int,) if field.type is int else (int, float)
        if type(value) not in kinds or not 0 < value < math.inf:
            raise DemoError(f"{path} has no valid {field.name}: fetch the checkpoint again")
    config = Config(**values)
    heads = config.num_attention_heads
    for holds, fault in (
        (
            config.num_experts_per_tok <= config.num_local_experts,
            "more experts a token than in all",
        ),
        (heads % config.num_key_value_heads == 0, "key heads that do not divide the heads"),
        (config.hidden_size % (2 * heads) == 0, "a hidden_size that gives no even head size"),
    ):
        if not holds:
            raise DemoError(f"{path} has {fault}: fetch the checkpoint again")
    ends = stored.get("eos_token_id")
    ends = [token for token in (ends if isinstance(ends, list) else [ends]) if type(token) is int]
    return config, bool(stored.get("tie_word_embeddings", False)), frozenset(ends)


def _homes(folder: Path) -> dict[str, Path]:
    """The file of each tensor. Other files, such as those left by an earlier save, play no part."""
    index, single = folder / _INDEX, folder / "model.safetensors"
    if index.exists():
        try:
            listed = json.loads(index.read_bytes())["weight_map"]
            homes = {name: folder / file for name, file in listed.items()}
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            raise DemoError(f"{index} is damaged: fetch the checkpoint again") from None
        # Saving in one file over an earlier save removes the shards, but not their index.
        if not single.exists() or any(path.exists() for path in set(homes.values())):
            return homes
    homes = {}
    shards = sorted(folder.glob("model-*-of-*.safetensors")) or folder.glob("model*.safetensors")
    for path in [single] if single.exists() else shards:
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118
                if homes.setdefault(name, path) != path:
                    raise DemoError(
                        f"{homes[name]} and {path} both have {name}: remove the old one"
                    )
    return homes


def _require_all_layers(homes: dict[str, Path], config: Config) -> None:
    numbers = (re.match(r"model\.layers\.(\d+)\.", name) for name in homes)
    stored = max((int(found[1]) + 1 for found in numbers if found), default=0)
    if stored > config.num_hidden_layers:
        raise DemoError(
            f"the weights have {stored} layers and config.json has {config.num_hidden_layers}: "
            "fetch the checkpoint again"
        )


def _read_tensor(
    folder: Path, homes: dict[str, Path], module: str, shape: tuple[int, ...]
) -> jax.Array:
    name = f"{module}.weight"
    if name not in homes or not homes[name].exists():
        raise DemoError(f"no safetensors file in {folder} has {name}: fetch them all again")
    # Opened each time, so that the whole file's pages do not stay mapped beside their copies.
    with _opened(homes[name]) as file:
        header = file.get_slice(name)
        if (dtype := header.get_dtype()) not in _FLOATS:
            raise DemoError(
                f"{name} is {dtype}, not 16- or 32-bit floats: use an unquantized model"
            )
        if (stored := tuple(header.get_shape())) != shape:
            raise DemoError(f"{name} is {stored}, not config.json's {shape}: {_ADVICE}")
        tensor = jax.device_put(file.get_tensor(name))
    if not _is_finite(tensor):
        raise DemoError(f"{name} holds NaN or infinity: fetch the checkpoint again")
    return tensor


@jax.jit
def _is_finite(tensor: jax.Array) -> jax.Array:
    return jnp.isfinite(tensor).all()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError):
        raise DemoError(f"{path} is damaged: fetch the checkpoint again") from None


@contextlib.contextmanager
def _hub_failures(name: str) -> Iterator[None]:
    """Turns whatever the hub's client raises, and the retries it logs, into one line."""
    level = hub_logging.get_verbosity()
    hub_logging.set_verbosity(hub_logging.CRITICAL)
    try:
        yield
    except DemoError:
        raise
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise DemoError(f"{name} is no folder and no public model on the hub: {_ADVICE}") from None
    except Exception as error:  # its HTTP library, and so the types, differ between versions
        raise DemoError(
            f"cannot download {name} from Hugging Face ({type(error).__name__}): "
            "check the name and your connection, or give --model a local folder"
        ) from None
    finally:
        hub_logging.set_verbosity(level)
