"""Everything that runs a model. torch and transformers live here alone."""
