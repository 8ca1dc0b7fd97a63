"""The timer, operation counts and quality figures with their intervals."""
