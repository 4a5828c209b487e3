"""The safetensors files of a checkpoint's folder."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import safetensors

from jaxaclnn.demo import DemoError, text

INDEX, FILES = "model.safetensors.index.json", "model*.safetensors"
_FLOATS = ("F16", "BF16", "F32", "F64")
_WEIGHT_SUFFIXES = (".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx", ".safetensors")


class Stored(NamedTuple):
    """A tensor that has not been read yet."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    def require_floats(self) -> None:
        if self.dtype not in _FLOATS:
            raise DemoError(
                f"{self.name} is {self.dtype}, not 16- or 32-bit floats: use an unquantized model"
            )

    def read(self) -> jax.Array:
        # Opened each time, so that the whole file's pages do not stay mapped beside their copies.
        with _opened(self.path) as file:
            tensor = jax.device_put(file.get_tensor(self.name))
        if not _is_finite(tensor):
            raise DemoError(f"{self.name} holds NaN or infinity: fetch the checkpoint again")
        return tensor


def files(folder: Path) -> list[Path]:
    """Those with the weights. Other files, such as those left by an earlier save, play no part."""
    index, single = folder / INDEX, folder / "model.safetensors"
    if index.exists():
        try:
            listed = {folder / x for x in text.read_json(index)["weight_map"].values()}
        except (TypeError, KeyError, AttributeError):
            raise DemoError(
                f"{index} has no valid weight_map: fetch the checkpoint again"
            ) from None
        # Saving in one file over an earlier save removes the shards, but not their index.
        if not single.exists() or any(path.exists() for path in listed):
            return sorted(listed)
    if single.exists():
        return [single]
    return sorted(folder.glob("model-*-of-*.safetensors")) or sorted(folder.glob(FILES))


def none_among(name: str, file_names: Iterable[str]) -> DemoError:
    """The error for a checkpoint that has these files, and none that `files` takes."""
    others = [x for x in file_names if x.endswith(_WEIGHT_SUFFIXES) and x != "training_args.bin"]
    if not others:
        return DemoError(f"{name} has no weights: the demo needs {FILES}")
    return DemoError(
        f"{name} has its weights in {min(others)}, and the demo reads only {FILES}: "
        "load it in transformers, and give --model the folder that save_pretrained writes"
    )


def headers(paths: Iterable[Path]) -> dict[str, Stored]:
    """Every tensor of these files, also one that the index leaves out."""
    found: dict[str, Stored] = {}
    for path in paths:
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118
                if name in found:
                    raise DemoError(
                        f"{found[name].path} and {path} both have {name}: remove the old one"
                    )
                header = file.get_slice(name)
                found[name] = Stored(path, name, header.get_dtype(), tuple(header.get_shape()))
    return found


@jax.jit
def _is_finite(tensor: jax.Array) -> jax.Array:
    return jnp.isfinite(tensor).all()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        path.open("rb").close()  # safetensors reports any cause as a missing file
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise text.damaged(path, error) from None
