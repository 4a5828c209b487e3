"""The model that the command line names. Its input is checked before its weights are read."""

from pathlib import Path
from typing import NamedTuple

from jaxaclnn import models
from jaxaclnn.models import checkpoint, loading
from jaxaclnn.models.adapters import Adapters


class Source(NamedTuple):
    name: str
    revision: str | None = None
    adapter: Path | None = None
    dtype: str = "float32"

    def find(self) -> "Found":
        found = checkpoint.find(self.name, self.revision)
        if self.adapter and not self.adapter.expanduser().is_dir():
            raise models.ModelError(f"{self.adapter} is not a folder: give --adapter an adapter's")
        return Found(self, found, models.load_tokenizer(self.name, revision=self.revision))


class Found(NamedTuple):
    source: Source
    checkpoint: checkpoint.Checkpoint
    tokenizer: models.Tokenizer

    @property
    def config(self) -> models.Config:
        return self.checkpoint.config

    @property
    def is_quantized(self) -> bool:
        return self.checkpoint.quantization is not None

    def load(self, weights: str) -> tuple[models.Model, Adapters | None]:
        """For a choice of `--weights`."""
        own = None if weights == "float32" else weights
        model, folder = loading.read(self.checkpoint, own, self.source.dtype), self.source.adapter
        return model, None if folder is None else models.load_adapters(model, folder)
