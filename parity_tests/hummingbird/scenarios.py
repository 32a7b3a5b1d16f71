"""Random reference states just before a contact.

A scenario is a function `(rng, level) -> (state, action)`, where the action is to be repeated.
"""

import numpy as np

from . import reference
from .reference import BEAK_TIP, CEILING_HEIGHT, SPHERES, UP, WALL_RADIUS, norm, normalize

MAX_SPEED = 0.96  # along each axis, where drag balances the maximum force


def sample_direction(rng):
    return normalize(rng.normal(size=3))


def sample_horizontal_direction(rng):
    return normalize(sample_direction(rng) * (1, 0, 1))


def sample_angles(rng):
    return np.radians([np.clip(rng.uniform(-90, 90), -80, 80), rng.uniform(0, 360)])


def sample_position(rng, level, height=0.0):
    """Sample a point `height` above the ground, uniformly within 11 m of the center."""
    x, z = sample_horizontal_direction(rng)[::2] * 11 * np.sqrt(rng.random())
    return level.to_world(x, z, height)


def sample_flower(rng, level):
    """Return a random flower's index, origin and axis."""
    index = rng.integers(level.flower_count)
    return index, level.flower_origins[index], level.flower_axes[index]


def sample_obstacle(rng, level, is_sphere):
    indices = [index for index, obstacle in enumerate(level.obstacles) if (obstacle.length == 0) == is_sphere]
    return level.obstacles[rng.choice(indices)]


def compute_angles(forward):
    """Return the pitch and yaw that face along `forward`, within the pitch limit."""
    pitch = np.clip(-np.arcsin(forward[1]), -np.radians(80), np.radians(80))
    return np.array([pitch, np.arctan2(forward[0], forward[2]) % (2 * np.pi)])


def make_state(level, position, angles, velocity=(0, 0, 0), rates=(0, 0)):
    motion = (np.array(values, float) for values in (position, velocity, angles, rates))
    return reference.State(level, *motion, nectar=np.full(level.flower_count, 100))


def compute_clearance(state):
    """Return the smallest distance between a sphere of the bird and any surface."""
    level, flower_index = state.level, state.find_nearest_flower()
    flower = level.flower_origins[flower_index], level.flower_axes[flower_index]
    clearances = []
    for name, center in state.sphere_centers.items():
        contacts = [
            reference.measure_flower_distance(center, *flower),
            *(reference.measure_capsule_distance(center, *obstacle) for obstacle in level.obstacles),
            reference.measure_ground_distance(center, level),
            reference.measure_wall_distance(center),
            reference.measure_ceiling_distance(center),
        ]
        clearances.append(min(contact.distance for contact in contacts) - SPHERES[name].radius)
    return min(clearances)


def approach_point(rng, level, point, heading, distance, sphere="beak", angles=None):
    """A turning bird at maximum speed along `heading`, whose `sphere` is `distance` before `point`."""
    force = heading / np.abs(heading).max()
    angles = sample_angles(rng) if angles is None else angles
    state = make_state(level, np.zeros(3), angles, MAX_SPEED * force, rng.uniform(-1, 1, 2))
    state.position = point - normalize(heading) * distance - state.sphere_centers[sphere]
    return state, np.array([*force, *rng.uniform(-1.5, 1.5, 2)])


def approach_solid(rng, level, point, normal):
    heading = 0.8 * sample_direction(rng) - normal
    return approach_point(rng, level, point, heading, rng.uniform(0.04, 0.2), "body")


def approach_flower(rng, level, point):
    heading = sample_direction(rng)
    sphere = rng.choice(list(SPHERES), p=(0.15, 0.25, 0.6))
    angles = compute_angles(normalize(heading + 0.7 * sample_direction(rng))) if sphere == "beak" else None
    return approach_point(rng, level, point, heading, rng.uniform(0.01, 0.12), sphere, angles)


# Scenarios


def fly_freely(rng, level):
    state = make_state(level, sample_position(rng, level, rng.uniform(0.2, 3.5)), sample_angles(rng))
    state.velocity, state.rates = rng.uniform(-MAX_SPEED, MAX_SPEED, 3), rng.uniform(-1, 1, 2)
    return state, rng.uniform(-1.5, 1.5, 5)


def hit_ground(rng, level):
    return approach_solid(rng, level, sample_position(rng, level), UP)


def slide_on_ground(rng, level):
    """From rest, with a force down and along the ground."""
    state = make_state(level, sample_position(rng, level, 0.15), sample_angles(rng))
    force = sample_horizontal_direction(rng) - rng.uniform(0.3, 0.9) * UP
    return state, np.array([*force, 0, 0])


def hit_sphere(rng, level):
    center, _, radius = sample_obstacle(rng, level, is_sphere=True)
    normal = sample_direction(rng)
    return approach_solid(rng, level, center + radius * normal, normal)


def hit_capsule(rng, level):
    base, length, radius = sample_obstacle(rng, level, is_sphere=False)
    if rng.random() < 0.3:  # the upper cap
        normal, height = normalize(sample_direction(rng) + UP), length
    else:
        normal, height = sample_horizontal_direction(rng), length * rng.random()
    return approach_solid(rng, level, base + height * UP + radius * normal, normal)


def hit_wall(rng, level):
    outward = sample_horizontal_direction(rng)
    return approach_solid(rng, level, WALL_RADIUS * outward + rng.uniform(0, CEILING_HEIGHT) * UP, -outward)


def hit_ceiling(rng, level):
    return approach_solid(rng, level, sample_position(rng, level) * (1, 0, 1) + CEILING_HEIGHT * UP, -UP)


def hit_corner(rng, level):
    """Where the ground meets an obstacle or the wall, or the wall meets the ceiling."""
    outward, choice = sample_horizontal_direction(rng), rng.random()
    if choice < 0.6:
        base, _, radius = level.obstacles[rng.integers(len(level.obstacles))]
        point, heading = level.to_world(*(base + radius * outward)[::2]), -outward - UP
    elif choice < 0.8:
        point, heading = level.to_world(*WALL_RADIUS * outward[::2]), outward - UP
    else:
        point, heading = WALL_RADIUS * outward + CEILING_HEIGHT * UP, outward + UP
    heading = heading + 0.2 * sample_direction(rng)
    return approach_point(rng, level, point, heading, rng.uniform(0.06, 0.2), "body")


def hit_petals(rng, level):
    _, origin, axis = sample_flower(rng, level)
    profile_position = rng.uniform(0, 3)
    radial, axial = (np.interp(profile_position, range(4), column) for column in reference.PETAL_PROFILE.T)
    outward = normalize(np.cross(axis, sample_direction(rng)))
    return approach_flower(rng, level, origin + axial * axis + radial * outward)


def hit_petals_with_head(rng, level):
    """Only a diagonal approach from nearby moves the head's center past a petal in one tick."""
    _, origin, axis = sample_flower(rng, level)
    point = origin + 0.027 * axis + 0.035 * normalize(np.cross(axis, sample_direction(rng)))
    return approach_point(rng, level, point, -np.sign(axis), rng.uniform(0.02, 0.03), "head")


def hit_stem(rng, level):
    _, origin, _ = sample_flower(rng, level)
    return approach_flower(rng, level, origin - rng.uniform(0.05, 0.3) * UP)


def feed_at_flower(rng, level):
    """A slow bird with its tip in the mouth of a flower, which may be nearly empty and may be the last."""
    index, origin, axis = sample_flower(rng, level)
    forward = normalize(0.5 * sample_direction(rng) - axis) if rng.random() < 0.7 else sample_direction(rng)
    velocity, rates = 0.05 * sample_direction(rng), rng.uniform(-0.3, 0.3, 2)
    state = make_state(level, np.zeros(3), compute_angles(forward), velocity, rates)
    tip = origin + rng.uniform(0.01, 0.04) * axis + 0.008 * sample_direction(rng)
    state.position = tip - state.to_world(BEAK_TIP)
    if rng.random() < 0.3:
        state.nectar[:] = 0
    state.nectar[index] = rng.choice([1, 3, 7, 100])
    return state, np.array([*(0.3 * sample_direction(rng) - 0.3 * axis), *rng.uniform(-1, 1, 2)])


SOLID_SCENARIOS = hit_ground, hit_sphere, hit_capsule, hit_wall, hit_ceiling


def sample_valid_start(rng, level, scenario):
    """Sample `scenario` until the bird starts within the wall and outside every shape."""
    while True:
        state, action = scenario(rng, level)
        if norm(state.position[::2]) < WALL_RADIUS and compute_clearance(state) > 0:
            return state, action


def randomize_history(rng, state):
    """Move `state` in place to a random point of an episode, often near its end, with some flowers empty."""
    keeps_nectar = rng.random(len(state.nectar)) < 0.7
    keeps_nectar[state.find_nearest_flower()] = rng.random() < 0.9
    if (state.nectar * keeps_nectar).any():
        state.nectar *= keeps_nectar
    state.target_index = rng.choice(np.flatnonzero(state.nectar))
    state.is_touching = rng.random() < 0.3
    state.decisions = rng.choice([rng.integers(997), 997, 998, 999], p=(0.7, 0.1, 0.1, 0.1))
    if np.count_nonzero(state.nectar) == 1 and rng.random() < 0.5:
        state.decisions = 999  # so that success and truncation can coincide
    state.collisions = rng.integers(30)
    state.first_sip = rng.integers(state.decisions + 1) * rng.integers(2)
    return state
