"""fastrl beside its peers and its ceilings. `python -m benchmarks.compare --help` is the way in."""
