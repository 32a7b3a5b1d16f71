"""Rendering of a level and a bird with matplotlib, on the host."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from verdax.envs.common.rendering import Picture, format_batch_suffix, has_concrete_arrays
from verdax.envs.hummingbird.bird import TICK_SECONDS, TICKS_PER_DECISION
from verdax.envs.hummingbird.level import Level
from verdax.envs.hummingbird.terrain import CEILING_HEIGHT, GRID_SIZE, WALL_RADIUS

if TYPE_CHECKING:
    from verdax.envs.hummingbird.engine import State

DECISION_SECONDS = TICKS_PER_DECISION * TICK_SECONDS
PATH_COLOR = "#14337d"
FLOWER_COLOR = "#e6198c"
COLLISION_COLOR = "#f03b12"
OBSTACLE_COLOR = "#8d8a86"
GROUND_COLORS = ("#4f8f58", "#9cc47e", "#e3dca6", "#c9a678")  # from low to high
_FLOWER_STYLE = {"ls": "", "marker": "o", "ms": 7, "mew": 1.2}
# matplotlib's line properties by legend label, in drawing order.
MARKER_STYLES: dict[str, dict[str, Any]] = {
    "Flight": {"color": PATH_COLOR, "lw": 1.4},
    "Start": {"color": PATH_COLOR, "ls": "", "marker": "s", "mec": "white", "ms": 7},
    "Flower": _FLOWER_STYLE | {"color": FLOWER_COLOR, "mec": "white"},
    "Emptied flower": _FLOWER_STYLE | {"color": "white", "mec": FLOWER_COLOR},
    "Collision": {"color": COLLISION_COLOR, "ls": "", "marker": "X", "mec": "black", "mew": 0.6, "ms": 9},
    "Bird": {"color": "gold", "ls": "", "marker": "D", "mec": PATH_COLOR, "ms": 7},
}
DIRECTION_LENGTH = 1.3  # meters; of the line that shows a flower's axis
_DIRECTION_STYLE: dict[str, Any] = {
    "color": "#7a0a48",
    "lw": 1.3,
    "zorder": 5.5,
}  # between flight and flowers
_CAPSULE_SEGMENTS = 12  # around the circumference
_PLOT_HEIGHT_INCHES = 5.2

Triangles = list[Float[np.ndarray, "corner 3"]]  # corners are (x, z, y): matplotlib's third axis is up
_ObstacleRows = Float[np.ndarray, "obstacle 5"]  # the base's x, y and z, the radius and the height


def render_state(state: "State") -> Picture:
    """Return a picture of `state`, or of the first episode if it is a batch."""
    batch_shape = state.decisions.shape
    episode = jax.tree.map(lambda leaf: np.asarray(leaf)[(0,) * len(batch_shape)], state)

    def draw_state(figure: Any) -> None:
        plot, position = LevelPlot(figure, episode.level), episode.bird.position
        plot.set_markers({"Bird": np.array([[position.x, position.y, position.z]])})
        plot.set_status(
            episode.nectar, episode.decisions, episode.collisions, format_batch_suffix(batch_shape)
        )
        plot.add_legend()

    return Picture((11, _PLOT_HEIGHT_INCHES + 0.3), draw_state)


def is_drawable(state: "State") -> bool:
    """Return whether `state` holds concrete arrays with the shapes of an episode or a batch."""
    return has_concrete_arrays(state) and state.level.heights.shape == (
        *state.decisions.shape,
        GRID_SIZE,
        GRID_SIZE,
    )


class LevelPlot:
    """A perspective view and a top view of a level, at the top of a figure. Markers are not to scale."""

    def __init__(self, figure: Any, level: Level) -> None:
        from matplotlib.colors import LinearSegmentedColormap

        self.figure, self.level = figure, level
        self.flower_positions, self.obstacle_bases = jax.device_get(_compute_world_positions(level))
        figure.set_layout_engine("none")
        self._height_fraction = height = _PLOT_HEIGHT_INCHES / figure.get_figheight()
        self.perspective_axes = figure.add_axes(
            (0, 1 - 0.98 * height, 0.5, 0.95 * height), projection="3d", computed_zorder=False
        )
        self.top_axes = figure.add_axes((0.6, 1 - 0.91 * height, 0.39, 0.77 * height))
        self.title = figure.text(0.5, 1 - 0.055 * height, "", ha="center", size=12)
        # By label of MARKER_STYLES.
        self.perspective_lines: dict[str, Any] = {}
        self.top_lines: dict[str, Any] = {}

        colormap = LinearSegmentedColormap.from_list("ground", GROUND_COLORS)
        obstacles = np.transpose([*self.obstacle_bases.T, level.obstacles.radius, level.obstacles.height])
        obstacles = obstacles[level.obstacles.radius > 0]
        terrain = _triangulate_terrain(np.asarray(level.heights))
        self._draw_perspective_view(terrain, obstacles, colormap)
        self._draw_top_view(terrain, obstacles, colormap)

    def set_markers(self, points_by_label: Mapping[str, Float[np.ndarray, "point 3"]]) -> None:
        """Replace the points of each label in `points_by_label`, whose keys are from MARKER_STYLES."""
        for label, points in points_by_label.items():
            if label not in self.top_lines:
                self.perspective_lines[label] = add_marker_line(self.perspective_axes, label)
                self.top_lines[label] = add_marker_line(self.top_axes, label)
            x, y, z = points.T
            self.perspective_lines[label].set_data_3d(x, z, y)
            self.top_lines[label].set_data(x, z)

    def set_status(
        self, nectar: Int[np.ndarray, " flower"], decisions: int, collisions: int, suffix: str = ""
    ) -> None:
        """Mark the flowers by `nectar`, and show the counters in the title, with `suffix` after the level."""
        level, present = self.level, self.level.flowers.present
        is_emptied = present & (nectar == 0)
        positions = self.flower_positions
        self.set_markers({"Flower": positions[nectar > 0], "Emptied flower": positions[is_emptied]})
        self.title.set_text(
            f"Seed {level.seed}, r = {level.radius:.3g} m, c = {level.density:.2g}{suffix}     "
            f"Time: {decisions * DECISION_SECONDS:.1f} s     "
            f"Emptied: {is_emptied.sum()} of {present.sum()}     Collisions: {collisions}"
        )

    def add_legend(self, *extra_handles: Any) -> None:
        """Add a legend beneath the views, for the markers set so far and `extra_handles`."""
        handles = [self.top_lines[label] for label in MARKER_STYLES if label in self.top_lines]
        handles += extra_handles
        anchor = 0.5, 1 - 1.025 * self._height_fraction
        self.figure.legend(
            handles=handles, loc="center", bbox_to_anchor=anchor, ncols=len(handles), columnspacing=1.2
        )

    def _compute_direction_lines(self) -> Float[np.ndarray, "3 point"]:
        """The x, y and z of one segment along each flower's axis, with NaN between the segments."""
        flowers = self.level.flowers
        origins = self.flower_positions[flowers.present]
        axes = np.transpose([flowers.axis.x, flowers.axis.y, flowers.axis.z])[flowers.present]
        lengths = np.array([0, DIRECTION_LENGTH, np.nan])[:, None]
        return (origins[:, None] + axes[:, None] * lengths).reshape(-1, 3).T

    def _draw_perspective_view(self, terrain: Triangles, obstacles: _ObstacleRows, colormap: Any) -> None:
        from matplotlib.colors import LightSource, to_rgba
        from mpl_toolkits.mplot3d.art3d import Poly3DCollection  # type: ignore[import-untyped]

        axes = self.perspective_axes
        ground_faces = [face for face in terrain if np.hypot(*face.mean(axis=0)[:2]) < WALL_RADIUS]
        obstacle_faces = [face for obstacle in obstacles for face in _triangulate_capsule(*obstacle)]
        max_height = max(self.level.heights.max(), 1)
        colors = [colormap(face[:, 2].mean() / max_height) for face in ground_faces]
        colors += [to_rgba(OBSTACLE_COLOR)] * len(obstacle_faces)
        # One collection, because matplotlib sorts by depth only within a collection.
        mesh = Poly3DCollection(
            ground_faces + obstacle_faces,
            facecolors=colors,
            edgecolors=colors,
            lw=0.3,
            shade=True,
            lightsource=LightSource(250, 55),
        )
        axes.add_collection3d(mesh)

        flowers = self.level.flowers
        for x, y, z, height in np.column_stack([self.flower_positions, flowers.height])[flowers.present]:
            axes.plot([x, x], [z, z], [y - height, y], color="darkgreen", lw=1, zorder=4)  # the stem
        line_x, line_y, line_z = self._compute_direction_lines()
        axes.plot(line_x, line_z, line_y, **_DIRECTION_STYLE)

        limits = (-WALL_RADIUS, WALL_RADIUS)
        axes.set(
            xlabel="x (m)", ylabel="z (m)", zlabel="y (m)", xlim=limits, ylim=limits, zlim=(0, CEILING_HEIGHT)
        )
        axes.set_zticks(range(0, math.ceil(CEILING_HEIGHT), 2))
        axes.zaxis.labelpad = -3
        axes.set_box_aspect((2 * WALL_RADIUS, 2 * WALL_RADIUS, CEILING_HEIGHT), zoom=1.12)
        axes.view_init(elev=38, azim=-65)

    def _draw_top_view(self, terrain: Triangles, obstacles: _ObstacleRows, colormap: Any) -> None:
        from matplotlib.patches import Circle

        axes = self.top_axes
        x, z, y = np.concatenate(terrain).T
        corner_indices = np.arange(len(x)).reshape(-1, 3)
        contour_heights = np.arange(0, max(y.max(), 1) + 0.25, 0.25)
        contours = axes.tricontourf(x, z, corner_indices, y, contour_heights, cmap=colormap)
        wall = axes.add_patch(Circle((0, 0), WALL_RADIUS, fill=False, zorder=2))
        contours.set_clip_path(wall)
        self.figure.colorbar(contours, label="Ground height (m)", shrink=0.8)

        radius_patch = axes.add_patch(
            Circle((0, 0), float(self.level.radius), fill=False, ls=":", label="Radius r")
        )
        obstacle_patches = [
            axes.add_patch(Circle((x, z), radius, fc=OBSTACLE_COLOR, ec="#444", label="Obstacle"))
            for x, _, z, radius, _ in obstacles
        ]
        line_x, _, line_z = self._compute_direction_lines()
        [direction_line] = axes.plot(line_x, line_z, label="Flower axis", **_DIRECTION_STYLE)
        handles = [*obstacle_patches[:1], radius_patch, direction_line]
        axes.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, columnspacing=1)
        limits = (-1.02 * WALL_RADIUS, 1.02 * WALL_RADIUS)
        axes.set(xlabel="x (m)", ylabel="z (m)", xlim=limits, ylim=limits, aspect=1)


def add_marker_line(axes: Any, label: str) -> Any:
    """Add an empty line in the style `MARKER_STYLES[label]` to `axes`, and return it.

    It is drawn in front of the terrain and of the labels that come earlier in MARKER_STYLES.
    """
    zorder = 5 + list(MARKER_STYLES).index(label)
    [line] = axes.plot([], [], label=label, zorder=zorder, clip_on=False, **MARKER_STYLES[label])
    return line


@jax.jit
def _compute_world_positions(level: Level) -> tuple[Float[Array, "flower 3"], Float[Array, "obstacle 3"]]:
    """The flowers' origins and the obstacles' bases."""
    return (
        level.flowers.to_world(level.heights).origin.to_array(),
        level.obstacles.to_world(level.heights).base.to_array(),
    )


def _triangulate_terrain(heights: Float[np.ndarray, "x z"]) -> Triangles:
    coordinates = np.linspace(-WALL_RADIUS, WALL_RADIUS, GRID_SIZE)
    x, z = np.meshgrid(coordinates, coordinates, indexing="ij")
    return _triangulate_grid(np.stack([x, z, heights], axis=-1))


def _triangulate_capsule(x: float, y: float, z: float, radius: float, height: float) -> Triangles:
    """The mesh extends a little below the base (`x`, `y`, `z`), because a slope can expose that part."""
    lower_latitudes = np.linspace(-math.pi / 6, 0, 2)
    upper_latitudes = np.linspace(0, math.pi / 2, _CAPSULE_SEGMENTS // 3 + 1)
    ring_heights = np.concatenate(
        [radius * np.sin(lower_latitudes), height - radius + radius * np.sin(upper_latitudes)]
    )
    ring_radii = radius * np.cos(np.concatenate([lower_latitudes, upper_latitudes]))
    longitudes = np.linspace(0, math.tau, _CAPSULE_SEGMENTS + 1)[:, None]
    coordinates = np.broadcast_arrays(
        x + ring_radii * np.cos(longitudes), z + ring_radii * np.sin(longitudes), y + ring_heights
    )
    return _triangulate_grid(np.stack(coordinates, axis=-1))


def _triangulate_grid(points: Float[np.ndarray, "row column 3"]) -> Triangles:
    """Split each cell along the diagonal on which both indices increase, as the engine's terrain does."""
    near, far = points[:-1, :-1], points[1:, 1:]
    halves = [near, points[1:, :-1], far], [near, far, points[:-1, 1:]]
    return list(np.concatenate([np.stack(half, axis=2).reshape(-1, 3, 3) for half in halves]))
