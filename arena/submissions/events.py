"""What a worker observes about its agent besides the actions. Each reply carries the new events."""

# The subject of each is a real path:
RELATIVE_READ = "relative_read"
ABSOLUTE_READ = "absolute_read"  # of the original, and not of the snapshot
CHANGED_READ = "changed_read"  # of a file that has changed since the snapshot
WRITE = "write"
# The subject is an absolute path, whose links are not resolved:
READ = "read"  # or import, of a file in the snapshot or its original
# The subject is the cause of the failure:
STREAM_ERROR = "stream_error"
# The subject is the name of a type:
TUPLE_IN_ACTION = "tuple_in_action"
NON_JSON_ACTION = "non_json_action"

Event = tuple[str, str]  # a kind and its subject

_recorded_events: set[Event] = set()
_queued_events: list[Event] = []


def record_event(kind: str, subject: str) -> None:
    """Queue the event (`kind`, `subject`) for the next reply, unless this process has already recorded it."""
    if (kind, subject) not in _recorded_events:
        _recorded_events.add((kind, subject))
        _queued_events.append((kind, subject))


def drain_events() -> list[Event]:
    """Remove and return the queued events."""
    events = _queued_events.copy()
    del _queued_events[: len(events)]  # an agent's thread may have added more
    return events
