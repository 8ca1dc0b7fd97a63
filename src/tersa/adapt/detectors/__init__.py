"""One reader for each family of detectors. Each makes a model give the rows that Tersa's own do."""
