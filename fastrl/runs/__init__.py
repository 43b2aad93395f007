"""Runs: settings, the one training loop, evaluation, and the run folder."""
