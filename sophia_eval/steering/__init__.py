"""What to do at each token of a response. NumPy only: every engine drives this same code."""
