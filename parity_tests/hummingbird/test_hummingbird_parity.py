"""The engine against the float64 reference, PhysX and exact geometry.

This is one module with one batch size, so that `step` compiles once. A `state` is the reference's, for one
bird, and a `batch` is the engine's state.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.envs import make
from verdax.envs.common.trees import index_tree
from verdax.envs.hummingbird.generation import generate_level
from verdax.envs.hummingbird.rays import HIT_SOLID, cast_ray
from verdax.envs.hummingbird.reward import EpisodeResult
from verdax.envs.hummingbird.settings import Senses

from . import conversion, geometry, reference, scenarios
from .reference import SOLIDS, SPHERES, UP, WALL_RADIUS, norm, normalize

BATCH_SIZE = 256
LEVEL_COUNT = 16
RAY_COUNT = 500
POSITION_ROUNDING = 2e-6  # two float32 ULPs at the wall
ANGLE_ROUNDING = 5e-7  # one float32 ULP at a yaw of 2π
# Fields that are not listed must be equal. The velocity has the widest tolerance, because the error of a
# contact's normal is the position's rounding error divided by the sphere's radius.
TRANSITION_TOLERANCES = defaultdict(int, position=2e-5, velocity=1e-3, angles=3e-6, rates=1e-6, reward=1e-6)
OBSERVATION_TOLERANCES = defaultdict(
    lambda: 1e-6, rays=1e-5, target=1e-4, alignments=1e-4, normal=2e-6, quaternion=1e-6
)

# For functions that run once on little data, where compilation is the whole cost.
unoptimized_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
cast_rays = unoptimized_jit(jax.vmap(cast_ray, in_axes=(None, 0, 0)))


def pair_flowers(level):
    """If r = 5, move every second flower to 0.1 m from its predecessor, so that a bird can touch both."""
    is_moved = (level.radius == 5) & (np.arange(32) % 2 == 1)
    partner_indices = np.arange(32) // 2 * 2
    x, z = level.flowers.x, level.flowers.z
    flowers = level.flowers.replace(
        x=jnp.where(is_moved, x[partner_indices] + 0.1, x), z=jnp.where(is_moved, z[partner_indices], z)
    )
    return level.replace(flowers=flowers)


class EngineHarness:
    """Runs the engine on a batch of birds. Bird `index` is on level `index % LEVEL_COUNT`."""

    def __init__(self):
        self.env = make("hummingbird")

        @unoptimized_jit
        @jax.vmap
        def reset(seed, radius, density):
            return self.env.reset_to(pair_flowers(generate_level(seed, radius, density)))

        radii, densities = np.meshgrid(np.float32([3, 5, 7, 11]), np.float32([0.1, 0.3, 0.5, 1]))
        seeds = np.arange(LEVEL_COUNT, dtype=np.uint32)
        initial = jax.device_get(reset(seeds, radii.ravel(), densities.ravel()))
        self.initial_batch = index_tree(initial, np.arange(BATCH_SIZE) % LEVEL_COUNT)
        self.levels = conversion.to_reference_levels(initial.level) * (BATCH_SIZE // LEVEL_COUNT)

    def sample_scenarios(self, rng, scenario_list):
        """Return the states and actions of a batch that has each of `scenario_list` on every level."""
        starts = [
            scenarios.sample_valid_start(rng, level, scenario_list[index // LEVEL_COUNT % len(scenario_list)])
            for index, level in enumerate(self.levels)
        ]
        states, actions = zip(*starts, strict=True)
        return states, np.float32(actions)

    def to_batch(self, states):
        return conversion.to_engine_batch(states, self.initial_batch)

    def to_states(self, batch):
        return conversion.to_reference_states(batch, self.levels)

    def step(self, batch, actions):
        return jax.device_get(self.env.step(batch, np.float32(actions)[:, None]))

    def run_rollout(self, states, action_sequence):
        """Return the batch after each decision."""
        batch, batches = self.to_batch(states), []
        for actions in action_sequence:
            batch, _ = self.step(batch, actions)
            batches.append(batch)
        return batches

    def simulate_positions(self, states, action_sequence):
        """Return the positions after each decision, as [bird, decision, 3]."""
        batches = self.run_rollout(states, action_sequence)
        return np.stack([conversion.to_points(batch.bird.position) for batch in batches], axis=1)

    def cast_without_flowers(self, level_index, origins, directions):
        episode = index_tree(self.initial_batch, level_index)
        episode = episode.replace(nectar=0 * episode.nectar)
        hits = cast_rays(episode, conversion.to_vector(origins), conversion.to_vector(directions))
        return jax.device_get(hits)


@pytest.fixture(scope="module")
def engine():
    return EngineHarness()


@pytest.fixture(scope="module")
def physx():
    pytest.importorskip("sapien", exc_type=ModuleNotFoundError)
    from . import physx

    return physx


# The float64 reference


def find_mismatches(actual, expected, tolerances):
    """Return the maximum error of each field of `expected` that exceeds its tolerance or is NaN."""
    errors = {name: np.abs(np.subtract(actual[name], expected[name], dtype=float)).max() for name in expected}
    return {name: error for name, error in errors.items() if not error <= tolerances[name]}


def match_reference(state, compute, compare):
    """Return the `compute(state)` for which `compare` finds no mismatch, and whether `state` was perturbed.

    Near a discontinuity, such as a grazing contact or a triangle's edge, rounding decides the result. It must
    still match the reference in every field, for some state within float32 rounding of `state`.
    """
    result = compute(state)
    mismatches = compare(result)
    if not mismatches:
        return result, False
    rng = np.random.default_rng(0)
    for _ in range(100):
        position = state.position + POSITION_ROUNDING * rng.uniform(-1, 1, 3)
        angles = state.angles + ANGLE_ROUNDING * rng.uniform(-1, 1, 2)
        result = compute(replace(state, position=position, angles=angles))
        if not compare(result):
            return result, True
    pytest.fail(f"The engine differs by {mismatches} at {state.position}, in decision {state.decisions}")


def get_compared_fields(state, reward, score, terminated, truncated):
    return {
        "position": state.position,
        "velocity": state.velocity,
        "angles": [*np.cos(state.angles), *np.sin(state.angles)],  # so that a yaw of 2π equals 0
        "rates": state.rates,
        "nectar": state.nectar,
        "target_index": state.target_index if state.nectar.any() else -1,
        "is_touching": state.is_touching,
        "decisions": state.decisions,
        "collisions": state.collisions,
        "first_sip": state.first_sip,
        "reward": reward,
        "score": score,
        "terminated": terminated,
        "truncated": truncated,
    }


def get_reference_fields(state):
    score = np.sum(state.nectar == 0)
    return get_compared_fields(state, state.reward, score, state.terminated, state.truncated)


def get_engine_fields(engine, step_result, index):
    """Return the compared fields of bird `index` in `step_result`, the result of `engine.step`."""
    batch, outcome = index_tree(step_result, slice(index, index + 1))
    [state] = conversion.to_reference_states(batch, [engine.levels[index]])
    return get_compared_fields(
        state, outcome.reward[0, 0], outcome.score[0, 0], outcome.terminated[0], outcome.truncated[0]
    )


@dataclass
class Transition:
    before: reference.State
    action: np.ndarray
    after: reference.State  # the reference's result, which matches the engine's
    was_perturbed: bool


def compare_step(engine, batch, actions):
    """Step `batch`, and fail unless the reference matches. Returns the next batch and the transitions."""
    step_result, transitions = engine.step(batch, actions), []
    for index, (before, action) in enumerate(
        zip(engine.to_states(batch), actions.astype(float), strict=True)
    ):
        actual = get_engine_fields(engine, step_result, index)

        def compare_decision(after, actual=actual):
            return find_mismatches(actual, get_reference_fields(after), TRANSITION_TOLERANCES)

        after, was_perturbed = match_reference(
            before, partial(reference.step, action=action), compare_decision
        )
        transitions.append(Transition(before, action, after, was_perturbed))
    next_batch, _ = step_result
    return next_batch, transitions


@pytest.fixture(scope="module")
def mixed_scenarios(engine):
    """A batch with every kind of contact at random points of an episode, and its actions."""
    rng = np.random.default_rng(1)
    scenario_list = [
        *scenarios.SOLID_SCENARIOS,
        scenarios.fly_freely,
        scenarios.hit_petals,
        scenarios.hit_stem,
        *[scenarios.hit_corner] * 2,
        *[scenarios.feed_at_flower] * 6,
    ]
    states, actions = engine.sample_scenarios(rng, scenario_list)
    return engine.to_batch([scenarios.randomize_history(rng, state) for state in states]), actions


@pytest.fixture(scope="module")
def mixed_batch(mixed_scenarios):
    batch, _ = mixed_scenarios
    return batch


@pytest.fixture(scope="module")
def transitions(engine, mixed_scenarios):
    """Two steps of two batches. Each starts from the engine's last state, so errors do not accumulate."""
    scenario_list = [*[scenarios.hit_petals] * 5, *[scenarios.hit_stem] * 2, scenarios.hit_petals_with_head]
    flower_states, flower_actions = engine.sample_scenarios(np.random.default_rng(2), scenario_list)
    transitions = []
    for batch, actions in mixed_scenarios, (engine.to_batch(flower_states), flower_actions):
        for _ in range(2):
            batch, step_transitions = compare_step(engine, batch, actions)
            transitions += step_transitions
    return transitions


def test_transitions_match_the_reference(transitions):
    # The fixture has already failed on any mismatch that rounding does not explain.
    assert sum(transition.was_perturbed for transition in transitions) <= 0.01 * len(transitions)


def test_comparison_detects_a_small_change_of_friction(engine, mixed_scenarios, monkeypatch):
    monkeypatch.setattr(reference, "FRICTION", 0.59)
    with pytest.raises(pytest.fail.Exception, match="velocity"):
        compare_step(engine, *mixed_scenarios)


def test_step_is_independent_of_the_rest_of_the_batch(engine, transitions):
    """The engine skips work that no bird of a batch needs, which a mixed batch never exercises."""
    for start in 0, 2 * BATCH_SIZE:
        step_transitions = transitions[start : start + BATCH_SIZE]
        batch = jax.device_get(engine.to_batch([transition.before for transition in step_transitions]))
        actions = np.array([transition.action for transition in step_transitions])
        mixed_result = engine.step(batch, actions)
        for index in range(BATCH_SIZE):
            copies_result = engine.step(*index_tree((batch, actions), [index] * BATCH_SIZE))
            actual = get_engine_fields(engine, copies_result, index)
            expected = get_engine_fields(engine, mixed_result, index)
            assert not find_mismatches(actual, expected, TRANSITION_TOLERANCES)


def test_transitions_cover_every_rule(transitions):
    counts = Counter()
    for transition in transitions:
        before, after = transition.before, transition.after
        is_success = after.terminated and not before.terminated
        conditions = {
            "success": is_success,
            "truncation": after.truncated,
            "success on the last decision": is_success and after.decisions == 1000,
            "new target": not after.terminated and after.target_index != before.target_index,
            "stale target": not after.terminated and after.target_index != after.find_nearest_flower(),
            "first sip": after.first_sip != before.first_sip,
            "collision": after.collisions > before.collisions,
            "contact continues": before.is_touching and after.is_touching,
            "contact ends": before.is_touching and not after.is_touching,
            "two solids in one tick": any(len(events & {*SOLIDS}) > 1 for events in after.events),
            "pitch limit": abs(after.angles[0]) == np.radians(80),
            "yaw wraps": abs(after.angles[1] - before.angles[1]) > np.pi,
            "clipped action": np.abs(transition.action).max() > 1,
        }
        counts.update(set().union(*after.events))
        counts.update(name for name, holds in conditions.items() if holds)
    contacts = *SOLIDS, "petals", "stem", "head moved back", "beak moved back"
    required = *contacts, "sip", "facing away", "emptied", *conditions
    assert {name: counts[name] for name in required if counts[name] < 3} == {}


def test_initial_states_match_the_reference(engine):
    starts = engine.initial_batch.level.start
    for index, state in enumerate(engine.to_states(engine.initial_batch)[:LEVEL_COUNT]):
        level, start = state.level, index_tree(starts, index)
        assert state.position == pytest.approx(level.to_world(start.x, start.z, start.height), abs=1e-5)
        assert state.angles.tolist() == [start.pitch, start.yaw]
        assert not np.any(
            [*state.velocity, *state.rates, state.is_touching, state.collisions, state.first_sip]
        )
        expected_flower_count = min(max(int(4 * level.radius * level.density + 0.5), 4), 32)
        assert state.nectar.tolist() == [100] * expected_flower_count
        assert (state.target_index, state.decisions) == (state.find_nearest_flower(), 0)


@pytest.fixture(scope="module")
def states_with_hits(engine, mixed_batch):
    return [(state, reference.cast_sensor_rays(state)) for state in engine.to_states(mixed_batch)]


def test_rays_cover_every_surface(states_with_hits):
    counts = Counter(hit.surface for _, hits in states_with_hits for hit in hits)
    assert min(counts[name] for name in ("flower", "obstacle", "ground", "wall", "ceiling", "nothing")) >= 10


def test_rays_along_triangle_edges_match_the_reference(engine):
    """Such a ray is so nearly parallel to one family of grid lines that rounding decides its side."""
    rng, level = np.random.default_rng(9), engine.levels[0]
    state = replace(engine.to_states(engine.initial_batch)[0], nectar=np.zeros(level.flower_count))
    origins, directions = [], []
    for _ in range(RAY_COUNT):
        # Aim just below a point of an edge, from a few meters back along it.
        vertex = rng.integers(-7, 8, 2) * reference.CELL_SIZE
        edge = np.array([(1, 0), (0, 1), (1, 1)][rng.integers(3)]) * rng.choice([-1, 1])
        target = level.to_world(*(vertex + edge * rng.random()), -0.02)
        origin = level.to_world(*(vertex - 2 * edge + rng.normal(0, 0.01, 2)), rng.uniform(0.1, 1))
        origins.append(np.float32(origin))
        directions.append(np.float32(normalize(target - origin)))
    actual = engine.cast_without_flowers(0, origins, directions).distance
    expected = [
        reference.cast_ray(state, *np.float64(ray)).distance for ray in zip(origins, directions, strict=True)
    ]
    assert actual == pytest.approx(expected, abs=2e-4)


def compare_observation(observation, expected_blocks):
    ends = np.cumsum([len(block) for block in expected_blocks.values()])
    assert observation.shape == (ends[-1],)
    actual_blocks = dict(zip(expected_blocks, np.split(observation, ends[:-1]), strict=True))
    return find_mismatches(actual_blocks, expected_blocks, OBSERVATION_TOLERANCES)


@pytest.mark.parametrize("disabled_block", [None, "rays", "normal", "orientation", "parameters"])
@pytest.mark.parametrize("layout", ["obs53", "obs24", "course46"])
def test_observations_match_the_reference(mixed_batch, states_with_hits, layout, disabled_block):
    senses = {"layout": layout} | ({disabled_block: False} if disabled_block else {})
    observations = np.asarray(make("hummingbird", senses=Senses(**senses)).observe(mixed_batch))[:, 0]
    stride = 8 if disabled_block else 1
    perturbed_count = 0
    for (state, hits), observation in list(zip(states_with_hits, observations, strict=True))[::stride]:

        def observe(candidate, state=state, hits=hits):
            candidate_hits = hits if candidate is state else reference.cast_sensor_rays(candidate)
            return reference.observe(candidate, candidate_hits, **senses)

        _, was_perturbed = match_reference(state, observe, partial(compare_observation, observation))
        perturbed_count += was_perturbed
    assert perturbed_count <= 0.01 * BATCH_SIZE


def test_penalties_and_island_rewards_match_the_reference(engine, mixed_batch):
    @unoptimized_jit
    @jax.vmap
    def compute_penalties_and_reward(episode):
        result = EpisodeResult.from_state(episode)
        return vars(result.penalties), result.compute_island_reward()

    penalties, rewards = jax.device_get(compute_penalties_and_reward(mixed_batch))
    expected_penalties = [reference.compute_penalties(level) for level in engine.levels[:LEVEL_COUNT]]
    for name in "overlap", "steep", "uneven":
        expected = [level_penalties[name] for level_penalties in expected_penalties]
        assert len(set(expected)) > 3
        assert penalties[name][:LEVEL_COUNT] == pytest.approx(expected, abs=1e-6)
    expected_rewards = [reference.compute_island_reward(state) for state in engine.to_states(mixed_batch)]
    assert rewards == pytest.approx(expected_rewards, abs=2e-6)


# Tunneling


def find_flower_crossings(state, start, end):
    """Yield "petals" or "stem" for each such surface that the segment from `start` to `end` crosses."""
    level = state.level
    horizontal_distances = norm(level.flower_origins[:, ::2] - start[::2])
    is_near = (state.nectar > 0) & (horizontal_distances < 0.06 + norm(end - start))
    for origin, axis in zip(level.flower_origins[is_near], level.flower_axes[is_near], strict=True):
        if geometry.crosses_petals(start, end, origin, axis):
            yield "petals"
        if geometry.enters_stem(start, end, origin):
            yield "stem"


def test_no_sphere_passes_through_petals_or_into_a_stem(transitions):
    """The engine exposes only whole decisions, so the ticks are those of the matching reference step."""
    crossings, crossings_without_contacts = Counter(), Counter()
    for transition in transitions:
        before, after = transition.before, transition.after
        for sphere in SPHERES:
            path = [centers[sphere] for centers in after.path]
            for start, end in pairwise(path):
                crossings.update((sphere, surface) for surface in find_flower_crossings(after, start, end))
            extrapolated = path[0] + before.velocity * reference.TICKS_PER_DECISION * reference.TICK_SECONDS
            crossings_without_contacts.update(
                (sphere, surface) for surface in find_flower_crossings(after, path[0], extrapolated)
            )
    assert not crossings
    for sphere in SPHERES:
        for surface in "petals", "stem":
            assert crossings_without_contacts[sphere, surface] >= 5


def test_flights_at_maximum_speed_do_not_penetrate_solids(engine):
    scenario_list = [*scenarios.SOLID_SCENARIOS, *[scenarios.hit_corner] * 3]
    initial_states, actions = engine.sample_scenarios(np.random.default_rng(3), scenario_list)
    trajectory = [engine.to_states(batch) for batch in engine.run_rollout(initial_states, [actions] * 15)]
    radii = [sphere.radius for sphere in SPHERES.values()]
    clearances_by_solid = defaultdict(list)
    for level_index, level in enumerate(engine.levels[:LEVEL_COUNT]):
        level_states = [state for states in trajectory for state in states[level_index::LEVEL_COUNT]]
        centers = np.array([[*state.sphere_centers.values()] for state in level_states])
        for solid, distances in geometry.measure_solid_distances(level, centers.reshape(-1, 3)).items():
            clearances_by_solid[solid].append(distances.reshape(-1, len(radii)) - radii)
    for solid in SOLIDS:
        clearances = np.concatenate(clearances_by_solid[solid])
        assert np.sum(clearances < 1e-4) >= 50, solid
        # A later contact of the same tick can push a sphere back in, but by less than the beak's radius.
        assert clearances.min() > -0.003, solid


# PhysX


def test_free_flight_matches_physx(engine, physx):
    rng = np.random.default_rng(4)
    # Each force is reversed after ten decisions, which keeps the bird above every obstacle.
    forces = rng.uniform(-1, 1, (10, 1, BATCH_SIZE, 5)) * (1, 0.2, 1, 0, 0)
    actions = np.concatenate([forces] * 10 + [-forces] * 10, axis=1).reshape(-1, BATCH_SIZE, 5)
    states = [
        scenarios.make_state(level, (0, 6.3, 0), scenarios.sample_angles(rng)) for level in engine.levels
    ]
    actual, scene = engine.simulate_positions(states, actions), physx.Scene()
    flights = [scene.simulate_flight(states[index], actions[:, index, :3]) for index in range(8)]
    expected = np.array([positions for positions, _ in flights])
    assert np.ptp(expected, axis=1).max() > 1
    assert norm(actual[:8] - expected).max() < 2e-5


def sample_rays(rng, level):
    """Return RAY_COUNT origins outside the obstacles, and directions, half of which aim near an obstacle."""
    origins = np.array(
        [scenarios.sample_position(rng, level, rng.uniform(0.01, 3)) for _ in range(RAY_COUNT)]
    )
    distances = geometry.measure_solid_distances(level, origins)
    is_outside = np.minimum(distances["sphere"], distances["capsule"]) > 0
    origins = np.resize(np.float32(origins[is_outside]), (RAY_COUNT, 3))
    targets = np.array([base + rng.random() * length * UP for base, length, _ in level.obstacles])
    aimed = targets[rng.integers(len(targets), size=RAY_COUNT)] + rng.normal(0, 0.3, (RAY_COUNT, 3)) - origins
    directions = np.where(rng.random((RAY_COUNT, 1)) < 0.5, aimed, rng.normal(size=(RAY_COUNT, 3)))
    return origins, np.float32(normalize(directions))


def test_rays_match_physx(engine, physx):
    rng, errors, counts = np.random.default_rng(5), [], Counter()
    for level_index, level in enumerate(engine.levels[:4]):
        origins, directions = sample_rays(rng, level)
        hits = engine.cast_without_flowers(level_index, origins, directions)
        scene = physx.Scene(level)
        for origin, direction, kind, distance in zip(
            origins, directions, hits.kind, hits.distance, strict=True
        ):
            surface, expected_distance = scene.cast_ray(origin, direction)
            end = origin + expected_distance * direction
            if norm(end[::2]) >= WALL_RADIUS:  # the PhysX scene has no wall, and its ground extends beyond it
                surface = "nothing"
            counts[surface] += 1
            assert (kind == HIT_SOLID) == (surface != "nothing")
            if kind == HIT_SOLID:
                errors.append(abs(distance - expected_distance))
    assert min(counts[surface] for surface in ("ground", "sphere", "capsule", "nothing")) >= 100
    assert np.median(errors) < 2e-6
    assert max(errors) < 3e-4


def remove_flowers_and_turning(state):
    return replace(state, nectar=0 * state.nectar, rates=np.zeros(2))


def stays_clear_of_wall(positions):
    """The PhysX scene has no wall, so other flights cannot be compared."""
    return norm(positions[:, ::2]).max() < WALL_RADIUS - 0.1


def measure_physx_errors(engine, physx, states, actions, decision_count):
    """Return each flight's maximum position error, grouped by the solids that it touched in PhysX."""
    states = [remove_flowers_and_turning(state) for state in states]
    actions = actions * (1, 1, 1, 0, 0)
    actual, errors = engine.simulate_positions(states, [actions] * decision_count), defaultdict(list)
    for level_index, level in enumerate(engine.levels[:LEVEL_COUNT]):
        scene = physx.Scene(level)
        for index in range(level_index, BATCH_SIZE, LEVEL_COUNT):
            if stays_clear_of_wall(actual[index]):
                forces = [actions[index, :3]] * decision_count
                expected, touched = scene.simulate_flight(states[index], forces)
                errors["+".join(sorted(touched))].append(norm(actual[index] - expected).max())
    return errors


def test_impacts_match_physx(engine, physx):
    scenario_list = [scenarios.hit_ground, scenarios.hit_sphere, scenarios.hit_capsule]
    states, actions = engine.sample_scenarios(np.random.default_rng(6), scenario_list)
    errors = measure_physx_errors(engine, physx, states, actions, decision_count=10)
    for solid in "ground", "sphere", "capsule":
        assert len(errors[solid]) >= 30
        assert np.median(errors[solid]) < 0.01
        assert max(errors[solid]) < 0.2  # a grazing impact amplifies a small error


def test_slides_match_physx(engine, physx):
    states, actions = engine.sample_scenarios(np.random.default_rng(7), [scenarios.slide_on_ground])
    errors = measure_physx_errors(engine, physx, states, actions, decision_count=50)["ground"]
    assert len(errors) >= 100
    assert np.median(errors) < 0.01
    assert max(errors) < 0.1


def test_frictionless_slides_match_physx(engine, physx, monkeypatch):
    """The engine's friction is a constant, so this tests the reference instead."""
    monkeypatch.setattr(reference, "FRICTION", 0)
    rng, level, errors = np.random.default_rng(8), engine.levels[0], []
    scene = physx.Scene(level, friction=0)
    for scenario in [scenarios.slide_on_ground, scenarios.hit_sphere, scenarios.hit_capsule] * 8:
        initial, action = scenarios.sample_valid_start(rng, level, scenario)
        initial, action = remove_flowers_and_turning(initial), action * (1, 1, 1, 0, 0)
        _, *trajectory = accumulate([action] * 15, reference.step, initial=initial)
        actual = np.array([state.position for state in trajectory])
        expected, touched = scene.simulate_flight(initial, [action[:3]] * len(trajectory))
        if touched and stays_clear_of_wall(actual):
            errors.append(norm(actual - expected).max())
    assert len(errors) >= 15
    assert np.median(errors) < 0.015
    assert max(errors) < 0.2
