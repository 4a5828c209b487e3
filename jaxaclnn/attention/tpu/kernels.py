"""The two passes, as the dispatch looks them up."""

from jaxaclnn.attention.tpu.backward import backward
from jaxaclnn.attention.tpu.forward import forward

__all__ = ["backward", "forward"]
