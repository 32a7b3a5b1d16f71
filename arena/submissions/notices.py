"""Why a submission that plays here would be rejected on Kaggle, or play differently there."""

from pathlib import Path
from typing import NamedTuple

from verdax.arena.submissions import events
from verdax.arena.submissions.events import Event

BYTE_ORDER_MARK = "byte_order_mark"
ARCHIVE_LAYOUT = "archive_layout"
ARCHIVE_SIZE = "archive_size"
KAGGLE_ARCHIVE_BYTES = 100 * 2**20

_MESSAGES = {
    BYTE_ORDER_MARK: "Kaggle would reject it: {} starts with a byte-order mark (BOM), which the official "
    "runner cannot compile. Save it as UTF-8 without one.",
    ARCHIVE_LAYOUT: "Kaggle would reject it: main.py is inside the archive's top directory {}/, and must be "
    "at the archive's root.",
    ARCHIVE_SIZE: f"Kaggle would reject it: {{}} is over the limit of {KAGGLE_ARCHIVE_BYTES >> 20} MiB.",
    events.RELATIVE_READ: "Kaggle would reject it if it needs {}: it opens that file relative to the working "
    "directory, which the official runner does not set to the agent's. Build the path from "
    'configuration["__raw_path__"].',
    events.ABSOLUTE_READ: "Kaggle would reject it if it needs {}: it opens that file by an absolute path on "
    'this machine. Build the path from configuration["__raw_path__"].',
    events.STREAM_ERROR: "Kaggle would reject it: under the official runner, sys.stdout and sys.stderr are "
    "StringIO objects, with no reconfigure, buffer, encoding or fileno, and it fails with {}.",
    events.TUPLE_IN_ACTION: "The official runners differ: an action holds a {} in place of a list. Here and "
    "in env.run that is ignored, but the HTTP runner makes it a list and executes it. Use lists.",
    events.NON_JSON_ACTION: "The official runners differ: an action holds a value that JSON cannot encode "
    "({}). Here and in env.run the action is played, but under the HTTP runner the whole turn is a silent "
    "pass. Use built-in types, such as int(value).",
}
READ_EVENT_KINDS = (events.RELATIVE_READ, events.ABSOLUTE_READ)


class Notice(NamedTuple):
    """One difference from Kaggle: the kind of event that showed it, and the message for the user."""

    kind: str
    message: str


def create_notices(recorded_events: set[Event]) -> list[Notice]:
    """Return a notice for each kind of `recorded_events` with a message, naming its first sorted subject."""
    subjects: dict[str, str] = {}
    for kind, subject in sorted(recorded_events):
        if kind in READ_EVENT_KINDS:
            if (events.WRITE, subject) not in recorded_events:  # it would write its own file on Kaggle too
                subjects.setdefault(kind, Path(subject).name)
        elif kind in _MESSAGES:
            subjects.setdefault(kind, subject)
    return [Notice(kind, _MESSAGES[kind].format(subject)) for kind, subject in subjects.items()]
