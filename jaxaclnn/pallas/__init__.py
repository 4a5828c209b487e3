"""The launchers that all Pallas kernels share."""
