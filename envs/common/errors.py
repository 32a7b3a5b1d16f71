"""The exception type of Verdax."""


class VerdaxError(ValueError):
    """Invalid input or an exceeded limit. The commands print its message without a traceback."""
