"""Speed and memory, as ratios to peers that are measured in the same run."""
