"""The command line of `jaxaclnn.models`, and a tiny model on all four operators."""

STEPS, TUNING_STEPS = 300, 30  # by default
EXAMPLE = "ibm-granite/granite-3.1-1b-a400m-instruct"
