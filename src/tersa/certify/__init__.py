"""Decides whether a model is within its budget: from drawing the images to the verdict and the review."""
