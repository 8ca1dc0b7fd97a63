"""Turns a plan into something that runs, for each kind of model."""
