"""The mechanisms. They need only torch."""
