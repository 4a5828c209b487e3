"""These kernels, as the passes call them."""

from jaxaclnn.moe.gpu.passes import Family
from jaxaclnn.moe.hopper import floats, quantized

FAMILY = Family(quantized.product_of, floats.laid_out)
