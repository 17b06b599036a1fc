"""Questions, their prompts and their gold answers."""
