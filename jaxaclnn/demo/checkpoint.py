"""Loads a Granite MoE checkpoint in Hugging Face's format, from the hub or from a folder."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import logging as hub_logging
from tokenizers import Tokenizer
from tqdm import tqdm

from jaxaclnn.demo import DemoError
from jaxaclnn.demo.model import Config, Layer, Params

EXAMPLE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_ADVICE = f"give --model a Granite MoE checkpoint, such as {EXAMPLE}"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Config
    tied: bool  # the embedding is also the output head


def find(name: str) -> Checkpoint:
    """The checkpoint in folder `name`, or else the hub's, downloaded if its architecture fits."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return Checkpoint(folder, *_read_config(name, folder / "config.json"))
    if folder.exists() or folder.is_absolute() or name.startswith("."):
        raise DemoError(f"{name} is not a folder: {_ADVICE}")
    with _hub_failures(name):
        config = _read_config(name, Path(huggingface_hub.hf_hub_download(name, "config.json")))
        files = ["config.json", "tokenizer.json", "model*.safetensors"]
        return Checkpoint(
            Path(huggingface_hub.snapshot_download(name, allow_patterns=files)), *config
        )


def tokenizer(checkpoint: Checkpoint) -> Callable[[str], list[int]]:
    """Text to tokens, with no special ones added."""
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
    return lambda text: loaded.encode(text, add_special_tokens=False).ids


def load(checkpoint: Checkpoint) -> Params:
    """Experts keep their stored type, which the matmul widens exactly; the rest is float32."""
    config, read = checkpoint.config, _tensor_reader(checkpoint.folder)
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
            up=jnp.asarray(read(f"{moe}.input_linear", (experts, 2 * inner, hidden))).mT,
            down=jnp.asarray(read(f"{moe}.output_linear", (experts, hidden, inner))).mT,
        )

    embedding = dense("model.embed_tokens", config.vocab_size, hidden)
    head = None if checkpoint.tied else dense("lm_head", config.vocab_size, hidden)
    with tqdm(range(config.num_hidden_layers), "loading", unit="layer") as numbers:
        layers = [jax.block_until_ready(layer(number)) for number in numbers]
    return Params(embedding, layers, dense("model.norm", hidden), head)


def _read_config(name: str, path: Path) -> tuple[Config, bool]:
    try:
        stored = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise DemoError(f"{name} has no readable config.json: {_ADVICE}") from None
    rope = stored.get("rope_parameters") or stored.get("rope_scaling") or {}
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
        if not isinstance(value, int if field.type is int else int | float) or value <= 0:
            raise DemoError(f"{path} has no valid {field.name}: fetch the checkpoint again")
    return Config(**values), bool(stored.get("tie_word_embeddings", False))


def _tensor_reader(folder: Path) -> Callable[[str, tuple[int, ...]], np.ndarray]:
    homes: dict[str, Path] = {}
    for path in sorted(folder.glob("model*.safetensors")):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                homes.update(dict.fromkeys(file.keys(), path))
        except (OSError, safetensors.SafetensorError):
            raise DemoError(f"{path} is damaged: fetch the checkpoint again") from None

    def read(module: str, shape: tuple[int, ...]) -> np.ndarray:
        name = f"{module}.weight"
        if name not in homes:
            raise DemoError(f"no safetensors file in {folder} has {name}: fetch them all again")
        # Opened each time, so that the whole file's pages do not stay mapped beside their copies.
        with safetensors.safe_open(homes[name], "numpy") as file:
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise DemoError(f"{name} is {tensor.shape}, not config.json's {shape}: {_ADVICE}")
        return tensor

    return read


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
