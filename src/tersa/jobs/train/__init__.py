"""Training: one loop, which a task supplies with data, a loss and a score."""
