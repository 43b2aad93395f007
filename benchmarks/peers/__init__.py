"""The other side of each comparison, at its best settings."""
