"""Envs behind one batched interface: compiled ones, envpool's and Gymnasium's."""
