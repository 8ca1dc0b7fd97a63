"""The parts that language models and the pixel classifier share."""
