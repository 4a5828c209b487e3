"""The safetensors files of a folder, read one tensor or one expert at a time."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxaclnn.models.files import FETCH_AGAIN, ModelError, damaged, read_json

INDEX, FILES = "model.safetensors.index.json", "model*.safetensors"
_FLOATS = {"F16": np.float16, "BF16": jnp.bfloat16, "F32": np.float32, "F64": np.float64}
_TYPES = _FLOATS | {"F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": jnp.float8_e8m0fnu}
_TYPES |= {f"{x}{8 * size}": f"{x.lower()}{size}" for x in "IU" for size in (1, 2, 4, 8)}
_WEIGHT_SUFFIXES = (".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx", ".safetensors")
STRIP = 512  # outputs at a time; a multiple of what the head is padded to


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read yet."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int  # its first byte in the file

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self._type()).itemsize

    def at(self, index: int) -> "Stored":
        """One entry of its first axis."""
        start = self.start + index * (self.nbytes // self.shape[0])
        return replace(self, shape=self.shape[1:], start=start)

    def strips(self) -> Iterator["Stored"]:
        """Some rows at a time, since an embedding may be much of its model."""
        rows, *rest = self.shape
        for row in range(0, rows, STRIP):
            yield replace(self.at(row), shape=(min(STRIP, rows - row), *rest))

    def equals(self, other: "Stored") -> bool:
        pairs = zip(self.strips(), other.strips(), strict=True)
        is_alike = (self.dtype, self.shape) == (other.dtype, other.shape)
        return is_alike and all(x.read().tobytes() == y.read().tobytes() for x, y in pairs)

    def require_floats(self, *shape: int) -> "Stored":
        if not self.is_float:
            raise ModelError(
                f"{self.name} is {self.dtype}, where only floats of 16 bits or more fit"
            )
        if self.shape != shape:
            raise ModelError(
                f"{self.name} is {self.shape}, not config.json's {shape}: {FETCH_AGAIN}"
            )
        return self

    def read(self) -> np.ndarray:
        """safetensors' own loaders lack FP8, and would keep a whole file's pages mapped."""
        dtype = self._type()
        try:
            octets = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.start)
            values = octets.view(dtype).reshape(self.shape)
        except (OSError, ValueError) as error:
            raise damaged(self.path, error) from None
        if self.is_float and not _is_finite(values):
            raise ModelError(f"{self.name} holds NaN or infinity: {FETCH_AGAIN}")
        return values.astype(np.float32) if self.dtype == "F64" else values

    def _type(self) -> Any:
        if self.dtype not in _TYPES:
            raise ModelError(f"{self.name} is {self.dtype}, which jaxaclnn cannot read")
        return _TYPES[self.dtype]


Modules = dict[str, dict[str, Stored]]  # by the module, and then the last part of the name


def _is_finite(values: np.ndarray) -> bool:
    """By the bits, since NumPy has no fast loop for floats of 16 bits. Each sign has its view."""
    views = (np.inf, f"i{values.itemsize}"), (-np.inf, f"u{values.itemsize}")
    return all(
        values.view(bits).max(initial=0) < np.array(end, values.dtype).view(bits)
        for end, bits in views
    )


def files(folder: Path) -> list[Path]:
    """Those with the weights. Other files, such as those left by an earlier save, play no part."""
    index, single = folder / INDEX, folder / "model.safetensors"
    if index.exists():
        try:
            listed = {folder / x for x in read_json(index)["weight_map"].values()}
        except (TypeError, KeyError, AttributeError):
            raise ModelError(f"{index} has no valid weight_map: {FETCH_AGAIN}") from None
        # Saving in one file over an earlier save removes the shards, but not their index.
        if not single.exists() or any(map(os.path.exists, listed)):
            return sorted(listed)
    if single.exists():
        return [single]
    return sorted(folder.glob("model-*-of-*.safetensors")) or sorted(folder.glob(FILES))


def none_among(name: str, file_names: Iterable[str]) -> ModelError:
    """The error for a checkpoint that has these files, and none that `files` takes."""
    others = [x for x in file_names if x.endswith(_WEIGHT_SUFFIXES) and x != "training_args.bin"]
    if not others:
        return ModelError(f"{name} has no weights: jaxaclnn needs {FILES}")
    return ModelError(
        f"{name} has its weights in {min(others)}, and jaxaclnn reads only {FILES}: "
        "load it in transformers, and give the folder that save_pretrained writes"
    )


def header(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """A file's tensors, and its metadata."""
    try:
        with path.open("rb") as file, safetensors.safe_open(path, "numpy"):  # which checks it
            size = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(size))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from None
    metadata = entries.pop("__metadata__", None) or {}
    return {
        name: Stored(path, name, x["dtype"], tuple(x["shape"]), 8 + size + x["data_offsets"][0])
        for name, x in entries.items()
    }, metadata


def modules(paths: Iterable[Path]) -> Modules:
    """Every tensor of these files."""
    found: Modules = {}
    for tensor in (x for path in paths for x in header(path)[0].values()):
        # Experts in one tensor are a bare parameter, with suffixes for what goes with it.
        bare = re.fullmatch(r"(.*\.experts\.(?:gate_up|down)_proj)_?(\w*)", tensor.name)
        module, part = bare.groups() if bare else tensor.name.rpartition(".")[::2]
        part = {"": "weight", "scale_inv": "weight_scale_inv"}.get(part, part)
        if (other := found.setdefault(module, {}).setdefault(part, tensor)) is not tensor:
            raise ModelError(
                f"{other.path} and {tensor.path} both have {tensor.name}: remove the old one"
            )
    return found
