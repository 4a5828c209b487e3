"""No kernel is the default until it has agreed with XLA on the chip that it is to run on."""
