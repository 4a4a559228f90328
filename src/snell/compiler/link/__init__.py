"""From kernels to an executable: in-place updates, waves, and the arena."""
