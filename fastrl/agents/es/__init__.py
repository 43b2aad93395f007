"""Evolution Strategies, with the whole population in one batch."""
