"""Builds the hummingbird's learners and their initial states from run settings."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Key

from verdax.agents.agent import bind_agent
from verdax.agents.cloning import Cloner, CloneState
from verdax.agents.common.ensemble import Ensemble
from verdax.agents.common.teachers import AgentTeacher
from verdax.agents.hummingbird.curriculum import GENERATORS, CurriculumEnv, JointPPO
from verdax.agents.hummingbird.generators import LevelGenerator, UniformGenerator
from verdax.agents.hummingbird.network import (
    BirdInputs,
    extend_features,
    has_extended_features,
    set_action_std,
)
from verdax.agents.hummingbird.roster import (
    TrainedWeights,
    create_bird_policy,
    load_birds,
    load_trained_weights,
)
from verdax.agents.policy import Weights
from verdax.agents.ppo import PPO, TrainState
from verdax.agents.settings.hummingbird import HummingbirdCloning, HummingbirdSettings, IslandSettings
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.formatting import format_count
from verdax.envs.hummingbird.env import make_environment
from verdax.envs.hummingbird.observation import get_observation_size
from verdax.envs.hummingbird.settings import Senses

# The label and the first decision of each part of an episode for which cloning reports an accuracy.
CLONING_STAGES = (("decisions 0-99", 0), ("later", 100))


def make_learner(settings: HummingbirdSettings, generator_class: type[LevelGenerator] | None = None) -> PPO:
    """Create the joint learner of bird and generator that `settings` configures, for one seed.

    `generator_class` is the user's own generator, if `settings` does not name a built-in one.
    """
    if generator_class is None:
        _check_built_in_generator(settings.island)
        generator_class = GENERATORS[settings.island.generator]
    task = make_environment(senses=settings.senses, near_flower_starts=settings.near_flower_starts)
    learner = JointPPO.create(CurriculumEnv(task), create_bird_policy(settings), settings.ppo)
    return learner.replace(island=settings.island, generator_class=generator_class)


def prepare_ppo(
    settings: HummingbirdSettings, resuming: bool = False, generator_class: type[LevelGenerator] | None = None
) -> tuple[PPO | Ensemble, TrainState]:
    """Create the PPO learner for `settings`, an ensemble if it has several seeds, and its initial state.

    With `resuming`, `settings.init` is not read, because the checkpoint holds all weights.
    `generator_class` is as for `make_learner`.
    """
    if settings.init_std is not None and not settings.init:
        raise VerdaxError("--init-std needs --init")
    if settings.ppo.anchor_weight:
        raise VerdaxError(
            f"--anchor-weight is {settings.ppo.anchor_weight:g}, but a bird has no anchor policy; "
            "the option is for fine-tuning on the farm"
        )
    initial = _load_initial_weights(settings) if settings.init and not resuming else None

    keys = jax.vmap(jax.random.key)(jnp.uint32(settings.seed) + jnp.arange(settings.seeds, dtype=jnp.uint32))
    learner: PPO | Ensemble
    state: Any
    if settings.seeds > 1:
        learner = Ensemble(make_learner(settings, generator_class))
        state = learner.start(keys)
    else:
        learner = make_learner(settings, generator_class)
        state = learner.start(keys[0])

    if initial is not None:
        birds = [_match_features(settings, initial.senses, weights) for weights in initial.birds]
        if settings.init_std is not None:
            birds = [set_action_std(weights, settings.init_std) for weights in birds]
        state = state.replace(weights=_stack_for_seeds(birds, settings.seeds))
        if initial.islands and initial.island_settings.generator == settings.island.generator:
            island_weights = _stack_for_seeds(initial.islands, settings.seeds)
            state = state.replace(generator=state.generator.replace(weights=island_weights))
    return learner, state


def prepare_cloning(settings: HummingbirdCloning, resuming: bool = False) -> tuple[Cloner, CloneState]:
    """Create the cloning learner for `settings`, on levels with uniform (r, c), and its initial state.

    With `resuming`, `settings.init` is not read, because the checkpoint holds all weights.
    """
    teachers = load_birds(settings.teacher)
    initial = load_trained_weights(settings.init) if settings.init and not resuming else None
    _check_default_senses(f"--teacher {settings.teacher}", teachers.senses)
    initial_weights = None
    if initial is not None:
        _check_default_senses(f"--init {settings.init}", initial.senses)
        initial_weights = _match_features(settings, initial.senses, initial.birds[0])

    key = jax.random.key(settings.seed)
    env = CurriculumEnv(make_environment(), UniformGenerator.create(IslandSettings(), key))
    teacher = _BirdTeacher(bind_agent(teachers.agents[0], None))
    learner = Cloner.create(env, teacher, create_bird_policy(settings), settings.bc, CLONING_STAGES)
    return learner, learner.start(key, initial_weights)


class _BirdTeacher(AgentTeacher):
    """Passes its agent the observation without the critic's features."""

    def compute_targets(
        self, memories: Any, state: Any, observation: BirdInputs, key: Key[Array, " batch"]
    ) -> Any:
        bird_observation, _ = observation
        return super().compute_targets(memories, state, bird_observation, key)


def _check_built_in_generator(settings: IslandSettings) -> None:
    """Raise `VerdaxError` if the generator of `settings` is unknown, or would ignore one of its options."""
    name, defaults = settings.generator, IslandSettings()
    if name not in GENERATORS:
        raise VerdaxError(f"--generator is {name!r}; expected {', '.join(GENERATORS)} or module:Class")
    if name in ("ppo", "hill") and settings.has_full_space:
        raise VerdaxError(
            f"--generator {name} sets only (r, c); with --space full, give --generator designer"
        )
    requirements = {
        ("evenness", "tilt", "blocking", "pillar_radius"): (
            name == "fixed" and settings.has_full_space,
            "--generator fixed --space full",
        ),
        ("objective",): (name == "designer", "--generator designer"),
        ("target_success",): (
            name == "designer" and settings.objective == "success",
            "--generator designer --objective success",
        ),
    }
    for field_names, (is_met, options) in requirements.items():
        for field_name in field_names:
            if not is_met and getattr(settings, field_name) != getattr(defaults, field_name):
                raise VerdaxError(f"--{field_name.replace('_', '-')} needs {options}")


def _match_features(
    settings: HummingbirdSettings | HummingbirdCloning, senses: Senses, weights: Weights
) -> Weights:
    """Convert the `weights` of `settings.init`, which has `senses`, to the network of `settings`."""
    observation_size = get_observation_size(senses.layout)
    is_extended = has_extended_features(weights, observation_size)
    if is_extended == create_bird_policy(settings).extended_features:
        return weights
    if is_extended:
        raise VerdaxError(f"--init {settings.init} has extended features; pass --extended-features True")
    return extend_features(weights, observation_size)


def _check_default_senses(argument: str, senses: Senses | None) -> None:
    if senses is None:
        raise VerdaxError(f"{argument} reads the whole state, which a learned bird does not observe")
    if senses != Senses():
        raise VerdaxError(f"Cloning requires the default senses, but {argument} has {senses}")


def _load_initial_weights(settings: HummingbirdSettings) -> TrainedWeights:
    trained = load_trained_weights(str(settings.init))
    layout, bird_count = trained.senses.layout, len(trained.birds)
    if layout != settings.senses.layout:
        raise VerdaxError(
            f"--init {settings.init} has the layout {layout}, not {settings.senses.layout}; "
            f"pass --layout {layout}"
        )
    if bird_count not in (1, settings.seeds):
        raise VerdaxError(
            f"--init {settings.init} holds {format_count(bird_count, 'bird')}, "
            f"but --seeds is {settings.seeds}; pass --seeds {bird_count}"
        )
    return trained


def _stack_for_seeds(weights: list[Weights], seed_count: int) -> Weights:
    """Stack `weights` along a seed axis, repeating a single member. One seed has no seed axis."""
    if seed_count == 1:
        return weights[0]
    repeated = weights * (seed_count // len(weights))
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *repeated)
