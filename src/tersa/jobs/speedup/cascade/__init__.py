"""Drafts, and the cascades that put them before the whole model."""
