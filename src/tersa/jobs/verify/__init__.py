"""Checks a shipped folder against its original, on new images."""
