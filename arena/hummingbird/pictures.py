"""Heat maps of the (r, c) grid, and pictures and animations of flights."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from verdax.agents.hummingbird.roster import Birds
from verdax.arena.hummingbird.flights import FlightTrajectory, record
from verdax.arena.hummingbird.summary import METRICS, Summary
from verdax.arena.hummingbird.surveys import GRID_DENSITIES, GRID_RADII
from verdax.arena.pages import check_figure_path
from verdax.envs.common.files import write_atomically
from verdax.envs.common.formatting import format_count
from verdax.envs.common.rendering import (
    PICTURE_SUFFIXES,
    Picture,
    capture_canvas,
    open_figure,
    quantize_image,
)
from verdax.envs.hummingbird.level import Level
from verdax.envs.hummingbird.rendering import (
    DECISION_SECONDS,
    GROUND_COLORS,
    MARKER_STYLES,
    OBSTACLE_COLOR,
    LevelPlot,
    add_marker_line,
)
from verdax.envs.hummingbird.terrain import CEILING_HEIGHT, sample_ground_height

DECISIONS_PER_FRAME = 5
FRAME_MILLISECONDS = 80
LAST_FRAME_MILLISECONDS = 2000
NEAR_OBSTACLE_DISTANCE = (
    0.3  # horizontal meters from the bird, within which the height panel shows an obstacle
)
_FLIGHT_FIGURE_INCHES = 11, 7.2


class _HeatMapPanel(NamedTuple):
    title: str
    get_value: Callable[[Summary], float]
    format_label: Callable[[Summary], str]
    colormap: str
    max_value: float | None = None  # of the color scale; None takes the largest value


_HEAT_MAP_PANELS = (
    _HeatMapPanel("Success", lambda cell: cell.success, lambda cell: f"{cell.success:.0%}", "viridis", 1),
    _HeatMapPanel(
        "Flowers collected, of those planted",
        lambda cell: cell.flowers / cell.planted,
        lambda cell: f"{cell.flowers:.1f}/{cell.planted:.0f}",
        "viridis",
        1,
    ),
    _HeatMapPanel(
        "Collisions", lambda cell: cell.collisions, lambda cell: f"{cell.collisions:.2f}", "viridis_r"
    ),
    _HeatMapPanel(
        METRICS["first"].label, lambda cell: cell.first, lambda cell: f"{cell.first:.0f}", "viridis_r"
    ),
)


def check_picture_paths(picture_paths: Sequence[Path | None], animation_path: Path | None) -> None:
    """Raise `VerdaxError` if one of `picture_paths` or `animation_path` cannot be written. None is valid."""
    for path in picture_paths:
        if path is not None:
            check_figure_path(path, PICTURE_SUFFIXES)
    if animation_path is not None:
        check_figure_path(animation_path, (".gif",))


def heat_map(cells: Sequence[Summary]) -> Picture:
    """Return heat maps of four metrics over `cells`, the result of `survey_grid`."""
    return Picture((10, 7.5), partial(_draw_heat_map, cells))


def flight_picture(track: FlightTrajectory) -> Picture:
    """Return a picture of `track`, the result of `record`: in perspective, from above and against time."""
    return Picture(_FLIGHT_FIGURE_INCHES, lambda figure: _FlightPlot(figure, track))


def render_flight(birds: Birds, level: Level, seed: int = 0) -> Picture:
    """Run the first of `birds` on one unbatched `level`, and return the picture of its flight.

    `seed` determines the bird's random keys.
    """
    return flight_picture(record(birds.agents[0], birds.senses, level, seed))


def animate_flight(trajectory: FlightTrajectory, path: Path) -> None:
    """Write `trajectory` to `path` as a GIF, replacing any existing file."""
    from PIL import Image

    last_step = len(trajectory.position) - 1
    frames = []
    with open_figure(_FLIGHT_FIGURE_INCHES, dpi=88) as figure:
        plot, canvas = _FlightPlot(figure, trajectory), figure.canvas
        # With one palette for all frames, the file stores only the pixels that change.
        plot.set_step(last_step // 2)
        canvas.draw()
        palette = quantize_image(capture_canvas(figure))
        # The terrain is slow to draw, so it is drawn once and copied under each frame.
        for artist in plot.animated_artists:
            artist.set_animated(True)
        canvas.draw()
        background = canvas.copy_from_bbox(figure.bbox)
        for step in [*range(0, last_step, DECISIONS_PER_FRAME), last_step]:
            canvas.restore_region(background)
            plot.set_step(step)
            for artist in plot.animated_artists:
                figure.draw_artist(artist)
            frames.append(capture_canvas(figure).quantize(palette=palette, dither=Image.Dither.NONE))
    durations = [FRAME_MILLISECONDS] * (len(frames) - 1) + [LAST_FRAME_MILLISECONDS]
    with write_atomically(Path(path), overwrite=True) as file:
        frames[0].save(file, "gif", save_all=True, append_images=frames[1:], duration=durations, loop=0)


def _draw_heat_map(cells: Sequence[Summary], figure: Any) -> None:
    figure.suptitle(f"Means over {format_count(cells[0].layouts, 'unseen layout')} a cell; darker is worse")
    for axes, panel in zip(figure.subplots(2, 2).flat, _HEAT_MAP_PANELS, strict=True):
        values = np.reshape([panel.get_value(cell) for cell in cells], (len(GRID_RADII), -1))
        max_value = panel.max_value or values.max() or 1
        image = axes.imshow(values, panel.colormap, origin="lower", aspect="auto", vmin=0, vmax=max_value)
        is_light = image.to_rgba(values)[..., 1] > 0.6  # by the green channel
        for (row, column), cell in zip(np.ndindex(values.shape), cells, strict=True):
            text_color = "black" if is_light[row, column] else "white"
            axes.text(column, row, panel.format_label(cell), ha="center", va="center", color=text_color)
        axes.set(title=panel.title, xlabel="Density c", ylabel="Radius r (m)")
        axes.set_xticks(range(len(GRID_DENSITIES)), [f"{density:g}" for density in GRID_DENSITIES])
        axes.set_yticks(range(len(GRID_RADII)), [f"{radius:g}" for radius in GRID_RADII])


class _FlightPlot:
    """A `LevelPlot` above a profile of height against time. It initially shows the whole trajectory."""

    def __init__(self, figure: Any, trajectory: FlightTrajectory) -> None:
        self._trajectory = trajectory
        self._level_plot = level_plot = LevelPlot(figure, trajectory.level)
        self._seconds = np.arange(len(trajectory.position)) * DECISION_SECONDS

        profile = figure.add_axes((0.06, 0.07, 0.91, 0.15))
        x, _, z = trajectory.position.T
        ground_height = jax.jit(sample_ground_height)(trajectory.level.heights, x, z)
        ground = profile.fill_between(
            self._seconds, ground_height, color=GROUND_COLORS[1], label="Ground beneath"
        )
        tops = self._compute_obstacle_tops()
        obstacles = profile.fill_between(
            (self._seconds[:, None] + np.array([-0.5, 0.5]) * DECISION_SECONDS).ravel(),
            tops.repeat(2),
            where=tops.repeat(2) > 0,
            color=OBSTACLE_COLOR,
            alpha=0.6,
            lw=0,
            zorder=0,
            label=f"Obstacle within {NEAR_OBSTACLE_DISTANCE} m",
        )
        profile.set(xlabel="Time (s)", ylabel="y (m)", xlim=(0, self._seconds[-1]), ylim=(0, CEILING_HEIGHT))
        self._profile_lines = {
            label: add_marker_line(profile, label) for label in MARKER_STYLES if label != "Flower"
        }

        self.set_step(len(trajectory.position) - 1)
        level_plot.add_legend(ground, obstacles)
        self.animated_artists = []
        for label in MARKER_STYLES:
            self.animated_artists += [level_plot.perspective_lines[label], level_plot.top_lines[label]]
        self.animated_artists += [*self._profile_lines.values(), level_plot.title]

    def set_step(self, step: int) -> None:
        """Show the trajectory up to decision `step`."""
        trajectory, steps = self._trajectory, np.arange(step + 1)
        steps_by_label = {
            "Flight": steps,
            "Start": steps[:1],
            "Collision": steps[np.diff(trajectory.collisions[steps], prepend=0) > 0],
            "Bird": steps[-1:],
        }
        self._level_plot.set_markers(
            {label: trajectory.position[indices] for label, indices in steps_by_label.items()}
        )
        self._level_plot.set_status(trajectory.nectar[step], step, trajectory.collisions[step])

        for label, indices in steps_by_label.items():
            self._profile_lines[label].set_data(self._seconds[indices], trajectory.position[indices, 1])
        is_emptied = trajectory.level.flowers.present & (trajectory.nectar[step] == 0)
        emptied_seconds = self._seconds[trajectory.nectar.argmin(axis=0)]
        self._profile_lines["Emptied flower"].set_data(
            emptied_seconds[is_emptied], self._level_plot.flower_positions[is_emptied, 1]
        )

    def _compute_obstacle_tops(self) -> Float[np.ndarray, " time"]:
        """The y of the highest obstacle within NEAR_OBSTACLE_DISTANCE of the bird; 0 if there is none."""
        obstacles = self._trajectory.level.obstacles
        x, _, z = self._trajectory.position.T[..., None]
        clearances = np.hypot(x - obstacles.x, z - obstacles.z) - obstacles.radius
        is_near = (obstacles.radius > 0) & (clearances < NEAR_OBSTACLE_DISTANCE)
        return np.where(is_near, self._level_plot.obstacle_bases[:, 1] + obstacles.height, 0).max(axis=1)
