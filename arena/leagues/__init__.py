"""Stored leagues: their file, the fingerprints of their players, and adding matches to them."""
