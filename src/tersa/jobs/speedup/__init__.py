"""The main job: search for the fastest model within a budget, verify it and report on it."""
