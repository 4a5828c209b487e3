"""These kernels, as the passes call them."""

from jaxaclnn.moe.gpu.passes import Family
from jaxaclnn.moe.hopper import decoded, floats, quantized

FAMILY = Family(quantized.product_of, decoded.product_of, floats.laid_out)
