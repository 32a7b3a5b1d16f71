"""Training curves: a run's metrics against its steps."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from verdax.agents.storage.run_logs import METRICS_FILE
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import wrap_file_errors
from verdax.envs.common.rendering import Picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WINDOW_COUNT = 24  # a smoothed curve has the mean of each window of consecutive updates
_MAX_COLUMN_COUNT = 3


def read_metrics(run: str | os.PathLike[str]) -> list[dict[str, float]]:
    """Return the metrics of each update in the run directory `run`, without an incomplete last line."""
    path = Path(run, METRICS_FILE)
    with wrap_file_errors(path, "file of metrics"):
        complete_lines, _, _ = path.read_bytes().rpartition(b"\n")
        return msgspec.json.Decoder().decode_lines(complete_lines)


def curves(run: str | os.PathLike[str], labels: Mapping[str, str]) -> Picture:
    """Plot metrics of the run directory `run`, each in a panel with its values and their windowed means.

    `labels` maps the name of each metric to the label of its axis.
    """
    records = read_metrics(run)
    logged_names = {name for record in records for name in record}
    if missing_names := labels.keys() - logged_names:
        available = ", ".join(sorted(logged_names)) or "nothing"
        raise VerdaxError(f"{run} has not logged {min(missing_names)!r}, only {available}")
    row_count = math.ceil(len(labels) / _MAX_COLUMN_COUNT)
    column_count = math.ceil(len(labels) / row_count)

    def draw_panels(figure: Figure) -> None:
        from matplotlib.ticker import EngFormatter

        for index, (name, label) in enumerate(labels.items()):
            points = np.array([(record["step"], record[name]) for record in records if name in record])
            windows = np.array_split(points, min(WINDOW_COUNT, len(points)))
            means = np.array([window.mean(axis=0) for window in windows])
            axes = figure.add_subplot(
                row_count, column_count, index + 1, xlabel="Training steps", ylabel=label
            )
            axes.plot(*points.T, ".", ms=3, color="0.7", label="One update")
            axes.plot(*means.T, label="Mean of neighbouring updates")
            axes.set_xlim(0, records[-1]["step"])
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)

    size_inches = (1 + 3 * max(column_count, 2), 0.5 + 2.75 * row_count)
    return Picture(size_inches, draw_panels)
