"""Process-level helpers that both the command lines and the library use. They do not import JAX."""
