"""The errors that bad arguments raise."""

MISSING = 161001
INVALID = 161002


class AclnnError(ValueError):
    """A missing or invalid argument.

    Attributes:
        code: CANN's status code, 161001 for a missing argument and 161002 for an invalid one.
    """

    def __init__(self, message: str, code: int = INVALID) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return f"{self.args[0]} [{self.code}]"


def invalid(name: str, got: object, expected: str) -> AclnnError:
    """The error for argument `name`, saying what came and what is expected."""
    return AclnnError(f"{name}: got {got}, expected {expected}")


def missing(name: str, expected: str) -> AclnnError:
    """The error for a required argument that is None."""
    return AclnnError(f"{name}: got None, expected {expected}", MISSING)


def require(holds: object, name: str, got: object, expected: str) -> None:
    """Raises `invalid(name, got, expected)` unless `holds`."""
    if not holds:
        raise invalid(name, got, expected)


def unfit_tiles(tiles: object, reason: str) -> AclnnError:
    """The error for tiles that the chip cannot hold."""
    return invalid("implementation", tiles, f"tiles that fit the chip: {reason}")
