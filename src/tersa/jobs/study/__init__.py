"""Studies: variants of one training run, over several seeds, compared in pairs."""
