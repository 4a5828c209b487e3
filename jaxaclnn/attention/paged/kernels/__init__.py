"""Paged attention's Pallas kernels, with the schedule and the merge that they share."""
