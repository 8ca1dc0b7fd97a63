"""Whole models, and the plain data that describes them."""
