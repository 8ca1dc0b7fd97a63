"""What the jobs do with a language model: time it, score it, explain it and generate with it."""
