"""The one training loop, and what it trains. `train`, `study` and the drafts stand on it."""
