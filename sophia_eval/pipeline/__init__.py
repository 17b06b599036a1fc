"""One file for each stage from questions to results."""
