"""Trust region policy optimization."""
