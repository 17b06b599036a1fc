"""What only a CPU uses: our loops in numba, and weights in 16 or 8 bits. It is imported where a model is on one."""
