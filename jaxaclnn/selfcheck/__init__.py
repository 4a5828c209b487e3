"""`python -m jaxaclnn.selfcheck`: compares each back end of this machine with the reference."""
