"""Benchmarking and profiling."""
