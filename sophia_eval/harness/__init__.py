"""The lm-eval model and tasks. lm-eval lives here alone."""
