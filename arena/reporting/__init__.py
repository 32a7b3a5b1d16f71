"""Statistics and text tables, which the reports are built from."""
