"""These kernels, as the passes call them."""

from jaxaclnn.moe.ampere import decoded, floats, quantized
from jaxaclnn.moe.gpu.passes import Family

FAMILY = Family(quantized.product_of, decoded.product_of, floats.laid_out)
