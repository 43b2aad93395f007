"""fastrl beside its peers and its ceilings. `python -m benchmarks --help` is the way in."""
