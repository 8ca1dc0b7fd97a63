"""The ways to make a model faster, one in each file. A target names those that it has."""
