"""A float64 NumPy reference of the hummingbird task, for one bird. It shares no code with the engine.

It is exhaustive where the engine prunes: rays are tested against all triangles, contacts against all
obstacles.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation


class Sphere(NamedTuple):
    center: np.ndarray  # in body coordinates
    radius: float


class Capsule(NamedTuple):
    base: np.ndarray  # the center of the lower cap
    length: float  # from `base` up to the center of the upper cap; 0 for a sphere
    radius: float


class SurfaceDistance(NamedTuple):
    distance: float
    normal: np.ndarray  # outward
    surface: str


class RayHit(NamedTuple):
    surface: str
    distance: float


TICK_SECONDS = 0.02
TICKS_PER_DECISION = 5
FRICTION = 0.6
WALL_RADIUS = 12.0
CEILING_HEIGHT = 6.7
CELL_SIZE = 0.75
RAY_LENGTH = 20.0
UP = np.array([0.0, 1.0, 0.0])
SOLIDS = "ground", "sphere", "capsule", "wall", "ceiling"
SPHERES = {
    "body": Sphere(np.array([0, -0.04, -0.04]), 0.04),
    "head": Sphere(np.array([0, -0.01, -0.005]), 0.02),
    "beak": Sphere(np.array([0, 0, 0.038]), 0.004),
}
BEAK_TIP = np.array([0, 0, 0.04])
PETAL_PROFILE = np.array([(0, -0.014), (0.009, 0), (0.015, 0.023), (0.04, 0.028)])  # (radial, axial)
NECTAR_PROFILE = np.array([(0, 0), (0.0037, 0), (0.0116, 0.024), (0, 0.024)])
STEM_RADIUS = 0.01
STEM_GAP = 0.05
_FAN_ANGLES = np.radians([0, 20, -20, 40, -40, 60, -60])
RAYS = [  # (origin, direction) in body coordinates
    ((0, -0.005, 0.02), (0, -1, 0)),
    *[((0, 0.005, 0.02), (np.sin(angle), 0, np.cos(angle))) for angle in _FAN_ANGLES],
    ((0, 0.005, 0.02), (0, 1, 0)),
]


def norm(vector):
    return np.sqrt((vector * vector).sum(axis=-1))


def normalize(vector):
    return vector / norm(vector)[..., None]


@dataclass
class Level:
    """The static part of an episode. It has no unused slots."""

    heights: np.ndarray  # [x, z]
    obstacle_rows: np.ndarray  # (x, z, radius, height)
    flower_rows: np.ndarray  # (x, z, height)
    flower_axes: np.ndarray
    radius: float
    density: float

    @cached_property
    def triangles(self):
        """[cell x, cell z, half, corner, 3], wound so that the normals point up."""
        x, z = np.meshgrid(*[np.linspace(-WALL_RADIUS, WALL_RADIUS, 33)] * 2, indexing="ij")
        grid = np.stack([x, self.heights, z], axis=-1)
        low, high = grid[:-1, :-1], grid[1:, 1:]
        halves = [low, high, grid[1:, :-1]], [low, grid[:-1, 1:], high]
        return np.stack([np.stack(half, axis=2) for half in halves], axis=2)

    @cached_property
    def normals(self):
        a, b, c = np.moveaxis(self.triangles, 3, 0)
        return normalize(np.cross(b - a, c - a))

    @cached_property
    def obstacles(self):
        return [
            Capsule(self.to_world(x, z), height - radius, radius)
            for x, z, radius, height in self.obstacle_rows
        ]

    @cached_property
    def flower_origins(self):
        return np.array([self.to_world(*row) for row in self.flower_rows])

    @property
    def flower_count(self):
        return len(self.flower_rows)

    def get_ground_plane(self, x, z):
        """Return a corner and the normal of the triangle beneath (`x`, `z`)."""
        cell_x, cell_z = (min(max(int((value + WALL_RADIUS) // CELL_SIZE), 0), 31) for value in (x, z))
        corner = self.triangles[cell_x, cell_z, 0, 0]
        half = int(z - corner[2] > x - corner[0])
        return corner, self.normals[cell_x, cell_z, half]

    def get_ground_normal(self, x, z):
        _, normal = self.get_ground_plane(x, z)
        return normal

    def to_world(self, x, z, height=0.0):
        """Return the point that is `height` above the ground at (`x`, `z`)."""
        corner, normal = self.get_ground_plane(x, z)
        rise = -(normal[0] * (x - corner[0]) + normal[2] * (z - corner[2])) / normal[1]
        return np.array([x, corner[1] + rise + height, z])


@dataclass
class State:
    """The state of one episode."""

    level: Level
    position: np.ndarray
    velocity: np.ndarray
    angles: np.ndarray  # pitch, yaw
    rates: np.ndarray  # of pitch and yaw
    nectar: np.ndarray
    target_index: int = 0
    is_touching: bool = False
    decisions: int = 0
    collisions: int = 0
    first_sip: int = 0  # 0 until the first sip
    # A trace of the last decision, for the tests to inspect.
    reward: float = 0.0
    events: list = field(default_factory=list)  # a set of event names for each tick
    path: list = field(default_factory=list)  # `sphere_centers` at the start and after each tick

    @property
    def rotation(self):
        (cos_pitch, cos_yaw), (sin_pitch, sin_yaw) = np.cos(self.angles), np.sin(self.angles)
        about_x = np.array([[1, 0, 0], [0, cos_pitch, -sin_pitch], [0, sin_pitch, cos_pitch]])
        about_y = np.array([[cos_yaw, 0, sin_yaw], [0, 1, 0], [-sin_yaw, 0, cos_yaw]])
        return about_y @ about_x

    @property
    def sphere_centers(self):
        return {name: self.to_world(sphere.center) for name, sphere in SPHERES.items()}

    @property
    def terminated(self):
        return not self.nectar.any()

    @property
    def truncated(self):
        return self.decisions >= 1000 and not self.terminated

    def to_world(self, body_point):
        return self.position + self.rotation @ body_point

    def sort_flowers_by_distance(self):
        """Return the indices of the flowers that hold nectar, nearest to the beak's tip first."""
        distances = norm(self.level.flower_origins - self.to_world(BEAK_TIP))
        return sorted(np.flatnonzero(self.nectar), key=lambda index: distances[index])

    def find_nearest_flower(self):
        return next(iter(self.sort_flowers_by_distance()), None)


# Distances


def measure_capsule_distance(point, base, length, radius):
    offset = point - base
    offset[1] -= min(max(offset[1], 0), length)
    axis_distance = np.sqrt(offset @ offset)
    return SurfaceDistance(axis_distance - radius, offset / axis_distance, "capsule" if length else "sphere")


def measure_ground_distance(point, level):
    corner, normal = level.get_ground_plane(point[0], point[2])
    return SurfaceDistance((point - corner) @ normal, normal, "ground")


def measure_wall_distance(point):
    inward = point * (-1, 0, -1)
    return SurfaceDistance(WALL_RADIUS - norm(inward), normalize(inward), "wall")


def measure_ceiling_distance(point):
    return SurfaceDistance(CEILING_HEIGHT - point[1], -UP, "ceiling")


def to_cylindrical(point, origin, axis):
    """Return `point` as (radial, axial), and the world directions of those two coordinates."""
    axial = (point - origin) @ axis
    outward = point - origin - axial * axis
    radial = norm(outward)
    return np.array([radial, axial]), np.array([outward / max(radial, 1e-30), axis])


def find_polyline_offset(point, vertices):
    """Return the shortest vector from the polyline through `vertices` to `point`."""
    offsets, edges = point - vertices[:-1], vertices[1:] - vertices[:-1]
    fractions = ((offsets * edges).sum(axis=1) / (edges * edges).sum(axis=1)).clip(0, 1)
    candidates = offsets - fractions[:, None] * edges
    return candidates[norm(candidates).argmin()]


def measure_flower_distance(point, origin, axis):
    coordinates, directions = to_cylindrical(point, origin, axis)
    petal_offset = find_polyline_offset(coordinates, PETAL_PROFILE)
    stem_top = origin - (STEM_GAP + STEM_RADIUS) * UP
    stem = measure_capsule_distance(point, stem_top - 100 * UP, 100, STEM_RADIUS)
    if stem.distance < norm(petal_offset):
        return stem._replace(surface="stem")
    return SurfaceDistance(norm(petal_offset), normalize(petal_offset) @ directions, "petals")


def measure_nearest_flower_distance(point, *flowers):
    """Each of `flowers` is (origin, axis)."""
    distances = (measure_flower_distance(point, *flower) for flower in flowers)
    return min(distances, key=lambda contact: contact.distance)


def measure_nectar_distance(point, origin, axis):
    coordinates, _ = to_cylindrical(point, origin, axis)
    radial, axial = coordinates
    cone_radius = np.interp(axial, NECTAR_PROFILE[1:3, 1], NECTAR_PROFILE[1:3, 0])
    if 0 <= axial <= 0.024 and radial <= cone_radius:
        return 0.0
    return norm(find_polyline_offset(coordinates, NECTAR_PROFILE))


# Dynamics. Every function but `step` modifies its state in place.


def integrate_flight(state, action):
    state.rates = state.rates + np.clip(action[3:] - state.rates, -0.04, 0.04)
    pitch, yaw = state.angles + state.rates * np.radians(100) * TICK_SECONDS
    state.angles = np.array([np.clip(pitch, -np.radians(80), np.radians(80)), yaw % (2 * np.pi)])
    state.velocity = (state.velocity + 2 * action[:3] * TICK_SECONDS) * (1 - 2 * TICK_SECONDS)
    state.position = state.position + state.velocity * TICK_SECONDS


def apply_contact_impulse(state, normal):
    """Remove the velocity against `normal`, and apply friction. Returns the velocity lost to friction."""
    inward_speed = max(0.0, -state.velocity @ normal)
    tangential = state.velocity - (state.velocity @ normal) * normal
    friction = tangential * min(1, FRICTION * inward_speed / max(norm(tangential), 1e-30))
    state.velocity = state.velocity + inward_speed * normal - friction
    return friction


def resolve_contacts(state, flowers, obstacles):
    surfaces = [(measure_nearest_flower_distance, flowers)] if flowers else []
    surfaces += [(measure_capsule_distance, obstacle) for obstacle in obstacles]
    surfaces += [
        (measure_ground_distance, [state.level]),
        (measure_wall_distance, []),
        (measure_ceiling_distance, []),
    ]
    for center, radius in SPHERES.values():
        offset = state.rotation @ center
        for measure_distance, shape in surfaces:
            distance, normal, surface = measure_distance(state.position + offset, *shape)
            if distance < radius:
                friction = apply_contact_impulse(state, normal)
                state.position = state.position + (radius - distance) * normal - friction * TICK_SECONDS
                state.events[-1].add(surface)


def prevent_tunneling(state, flowers):
    for name in ("head", "beak"):
        center, radius = SPHERES[name]
        points = np.linspace(state.path[-1][name], state.to_world(center), 16)
        start_distance = measure_nearest_flower_distance(points[0], *flowers).distance
        if norm(points[-1] - points[0]) + radius < start_distance:
            continue  # no flower is within reach; this only saves time
        for previous, point in pairwise(points):
            if measure_nearest_flower_distance(point, *flowers).distance < min(radius / 2, start_distance):
                state.position = state.position + previous - points[-1]
                apply_contact_impulse(state, measure_nearest_flower_distance(previous, *flowers).normal)
                state.events[-1].add(f"{name} moved back")
                break


def consume_nectar(state, flower_index):
    origin, axis = state.level.flower_origins[flower_index], state.level.flower_axes[flower_index]
    alignment = state.rotation[:, 2] @ -axis
    if measure_nectar_distance(state.to_world(BEAK_TIP), origin, axis) > 0.008:
        return
    if alignment <= 0:
        state.events[-1].add("facing away")
        return
    state.nectar[flower_index] -= 1
    state.reward += 0.01 + 0.02 * alignment
    state.first_sip = state.first_sip or state.decisions
    state.events[-1].add("sip")
    if state.nectar[flower_index] == 0:
        state.events[-1].add("emptied")
        state.target_index = state.find_nearest_flower()


def step(previous, action):
    """Return the state one decision after `previous`."""
    level, action = previous.level, np.clip(action, -1, 1)
    state = replace(previous, nectar=previous.nectar.copy(), events=[], path=[previous.sphere_centers])
    state.decisions += 1
    state.reward = -0.002 - 0.001 * (1 - level.density) * level.radius / 11
    obstacles = sorted(
        level.obstacles, key=lambda obstacle: measure_capsule_distance(state.position, *obstacle).distance
    )
    for _ in range(TICKS_PER_DECISION):
        state.events.append(set())
        integrate_flight(state, action)
        nearby_indices = state.sort_flowers_by_distance()[:2]
        flowers = [(level.flower_origins[index], level.flower_axes[index]) for index in nearby_indices]
        resolve_contacts(state, flowers, obstacles)
        if flowers:
            prevent_tunneling(state, flowers)
            consume_nectar(state, nearby_indices[0])
        state.path.append(state.sphere_centers)
    state.is_touching = not set().union(*state.events).isdisjoint(SOLIDS)
    if state.is_touching and not previous.is_touching:
        state.collisions += 1
        state.reward -= 0.5
    return state


# Rays


def solve_quadratic(a, half_b, c):
    """Return the roots of a·t² + 2·half_b·t + c, the smaller first; NaN where there are none."""
    with np.errstate(invalid="ignore", divide="ignore"):
        root = np.sqrt(half_b**2 - a * c)
        return (-half_b - root) / a, (-half_b + root) / a


def find_nearest_hit(distances):
    """Return the smallest non-negative of `distances`, or infinity."""
    return np.min(distances, where=np.asarray(distances) >= 0, initial=np.inf)


def intersect_triangles(origin, direction, triangles):
    """The Möller-Trumbore algorithm, in its notation."""
    a, b, c = np.ascontiguousarray(triangles.reshape(-1, 3, 3).transpose(1, 2, 0))
    p, offset = np.cross(direction, c - a, axis=0), origin[:, None] - a
    q = np.cross(offset, b - a, axis=0)
    determinant = ((b - a) * p).sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        u, v, t = [(offset * p).sum(axis=0), direction @ q, ((c - a) * q).sum(axis=0)] / determinant
        return find_nearest_hit(t[(u >= 0) & (v >= 0) & (u + v <= 1)])


def intersect_spheres(origin, direction, centers, radii):
    """A ray that starts inside a sphere misses it, because its entry point is behind `origin`."""
    offsets = origin - centers
    entry, _ = solve_quadratic(1, offsets @ direction, norm(offsets) ** 2 - radii**2)
    return find_nearest_hit(entry)


def intersect_cylinders(origin, direction, centers, radii):
    """Return the entry and exit distances for infinite vertical cylinders."""
    offsets, horizontal = (origin - centers)[..., ::2], direction[::2]
    return solve_quadratic(horizontal @ horizontal, offsets @ horizontal, norm(offsets) ** 2 - radii**2)


def intersect_capsules(origin, direction, capsules):
    base, length, radius = map(np.array, zip(*capsules, strict=True))
    axis_points = base + np.clip(origin[1] - base[:, 1], 0, length)[:, None] * UP
    starts_outside = norm(origin - axis_points) > radius
    base, length, radius = base[starts_outside], length[starts_outside], radius[starts_outside]
    side_entry, _ = intersect_cylinders(origin, direction, base, radius)
    entry_height = origin[1] + side_entry * direction[1] - base[:, 1]
    return min(
        find_nearest_hit(side_entry[(entry_height >= 0) & (entry_height <= length)]),
        intersect_spheres(origin, direction, base, radius),
        intersect_spheres(origin, direction, base + length[:, None] * UP, radius),
    )


def cast_ray(state, origin, direction):
    level = state.level
    _, wall_exit = intersect_cylinders(origin, direction, 0, WALL_RADIUS)
    hits = [
        RayHit("flower", intersect_spheres(origin, direction, level.flower_origins[state.nectar > 0], 0.04)),
        RayHit("obstacle", intersect_capsules(origin, direction, level.obstacles)),
        RayHit("ground", intersect_triangles(origin, direction, level.triangles)),
        RayHit("wall", find_nearest_hit(wall_exit)),
        RayHit("ceiling", (CEILING_HEIGHT - origin[1]) / direction[1] if direction[1] > 0 else np.inf),
        RayHit("nothing", RAY_LENGTH),
    ]
    return min(hits, key=lambda hit: hit.distance)


def cast_sensor_rays(state):
    return [cast_ray(state, state.to_world(origin), state.rotation @ direction) for origin, direction in RAYS]


# Observation and rewards


def observe(state, hits, layout="obs53", rays=True, normal=True, orientation=True, parameters=True):
    """Return the observation's blocks by name, in order.

    `hits` is `cast_sensor_rays(state)`, which is too slow to repeat for each layout.
    """
    level = state.level
    offset = level.flower_origins[state.target_index] - state.to_world(BEAK_TIP)
    inward = -level.flower_axes[state.target_index]
    alignments = np.array([normalize(offset) @ inward, state.rotation[:, 2] @ inward])
    quaternion = orientation * Rotation.from_euler("YX", state.angles[::-1]).as_quat()
    first_category = {"flower", "obstacle", "ground"} if layout == "course46" else {"flower"}
    ray_readings = rays * np.array(
        [
            [
                surface in first_category,
                surface not in {*first_category, "nothing"},
                surface == "nothing",
                distance / RAY_LENGTH,
            ]
            for surface, distance in hits
        ]
    )
    if layout == "course46":
        return {
            "rays": ray_readings.ravel(),
            "quaternion": quaternion,
            "target": normalize(offset),
            "alignments": alignments,
            "distance": np.array([norm(offset) / 20]),
        }
    blocks = {
        "rays": ray_readings.ravel() if layout == "obs53" else ray_readings[:, 3],
        "target": offset / (norm(offset) + 0.25),
        "velocity": state.velocity,
        "quaternion": -quaternion if quaternion[3] < 0 else quaternion,
        "normal": normal * level.get_ground_normal(*state.position[::2]),
        "parameters": parameters * np.array([level.radius / 11, level.density]),
    }
    if layout == "obs53":
        blocks["alignments"] = alignments
    return blocks


def compute_penalties(level):
    positions = level.flower_origins[:, ::2]
    spacing = np.array([np.sort(norm(positions - position))[1] for position in positions])
    slopes = np.degrees([np.arccos(level.get_ground_normal(*position)[1]) for position in positions])
    return {
        "overlap": np.mean(spacing < 0.5),
        "steep": np.mean(slopes > 30),
        "uneven": min(1, spacing.std() / spacing.mean()),
    }


def compute_island_reward(state):
    collected, planted = np.sum(state.nectar == 0), len(state.nectar)
    first_sip = state.first_sip or 1000
    play_reward = (2 * collected - planted) / 14 - 0.05 * min(state.collisions, 20) - first_sip / 1000
    return play_reward - sum(compute_penalties(state.level).values())
