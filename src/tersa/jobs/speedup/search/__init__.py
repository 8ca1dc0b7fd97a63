"""Finds fast forms of the whole model: its precision and its tokens, by measured time."""
