"""Envs behind one batched interface: the built-in ones, envpool's and Gymnasium's."""
