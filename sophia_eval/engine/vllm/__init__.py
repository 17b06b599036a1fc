"""vLLM as a backend. Only `start` and `worker` import it."""
