"""Banks: how recipes are fitted and stored, and which prefixes test them. Arrays in, and no model."""
