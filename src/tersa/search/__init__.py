"""Builds, times and scores plans. A plan is a tuple of levers."""
