"""Helpers that the environments, the agents and the arena share. This module must not import JAX."""
