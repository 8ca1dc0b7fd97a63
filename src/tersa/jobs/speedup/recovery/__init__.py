"""Changes to the weights that make up for a deeper cut, from images that need no labels."""
