"""Compressed-sensing attention inside pretrained transformers models."""
