"""Many runs from one command: seeds and a grid of options, on this machine or on a Ray cluster."""
