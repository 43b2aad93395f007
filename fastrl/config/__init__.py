"""Options, presets, and how they become the settings of a run. Nothing here imports torch or numba."""
