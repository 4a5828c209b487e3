"""Published mixture-of-experts models on jaxaclnn's operators. It needs the `models` extra."""

from jaxaclnn.models.adapters import Adapter, init_adapters
from jaxaclnn.models.files import ModelError
from jaxaclnn.models.generation import Completion, generate
from jaxaclnn.models.loading import load
from jaxaclnn.models.model import Config, Model
from jaxaclnn.models.peft import load_adapters, save_adapters
from jaxaclnn.models.placement import split
from jaxaclnn.models.scoring import log_probs, logits
from jaxaclnn.models.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "Adapter",
    "Completion",
    "Config",
    "Model",
    "ModelError",
    "Tokenizer",
    "generate",
    "init_adapters",
    "load",
    "load_adapters",
    "load_tokenizer",
    "log_probs",
    "logits",
    "save_adapters",
    "split",
]
