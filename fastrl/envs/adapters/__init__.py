"""Envs from other libraries behind the batched interface: envpool's, single Gymnasium envs and vector envs."""
