"""`python -m jaxaclnn.ascend` builds the handlers ahead of their first use and prints the path."""

import sys

from jaxaclnn.ascend.build import library
from jaxaclnn.ffi.build import Unavailable

if __name__ == "__main__":
    try:
        print(library())
    except Unavailable as error:
        sys.exit(str(error))
