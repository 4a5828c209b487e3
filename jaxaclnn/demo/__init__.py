"""A Granite mixture-of-experts transformer on the four operators: `python -m jaxaclnn.demo`."""

STEPS = 300  # of training, by default
EXAMPLE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OTHER_MODEL = f"give --model a Granite MoE checkpoint, such as {EXAMPLE}"


class DemoError(Exception):
    """A problem that the user can fix; its message is one line that says how."""
