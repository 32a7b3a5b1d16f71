"""Text formatting that messages and reports share."""


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return `count` followed by `noun`, as in "1 seed" or "1,024 seeds". `plural` is an irregular plural."""
    if count == 1:
        return f"{count:,} {noun}"
    return f"{count:,} {plural or noun + 's'}"
