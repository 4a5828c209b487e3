"""What attention's kernels share: vectors for rows and keys, and the guards against NaN."""
