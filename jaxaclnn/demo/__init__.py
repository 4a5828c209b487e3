"""A Granite mixture-of-experts transformer on the four operators: `python -m jaxaclnn.demo`."""

STEPS = 300  # of training, by default


class DemoError(Exception):
    """A problem that the user can fix; its message is one line that says how."""
