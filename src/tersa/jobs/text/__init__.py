"""The jobs on language models."""
