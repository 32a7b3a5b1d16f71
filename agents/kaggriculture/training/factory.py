"""Building a farm run's learner and initial state from its settings."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from verdax.agents.agent import Remembering, bind_agent
from verdax.agents.cloning import Cloner, CloneState
from verdax.agents.common.teachers import Teacher
from verdax.agents.kaggriculture.ghosts import Ghosts, count_units
from verdax.agents.kaggriculture.knn.agent import TapeAgent
from verdax.agents.kaggriculture.network import NEURAL
from verdax.agents.kaggriculture.network.adapters import PolicyAdapter
from verdax.agents.kaggriculture.network.farmer import NeuralAgent, load_shipped_agent
from verdax.agents.kaggriculture.network.market import MARKET_HEADS
from verdax.agents.kaggriculture.network.presets import CLONE_REWARD, create_policy, has_privileged_critic
from verdax.agents.kaggriculture.network.privileged_game import PrivilegedGame
from verdax.agents.kaggriculture.network.user_policies import NO_POLICIES, TrainingPolicies
from verdax.agents.kaggriculture.planner.agent import Planner
from verdax.agents.kaggriculture.roster import find_script_parameters, is_submission_name, load_agent
from verdax.agents.kaggriculture.script.files import load_parameters
from verdax.agents.kaggriculture.training.demonstrations import (
    FarmAgentTeacher,
    RecordedTeacher,
    Reruns,
    ScriptTeacher,
)
from verdax.agents.kaggriculture.training.league import LeaguePPO, LeagueState
from verdax.agents.kaggriculture.training.opponent_env import GhostBuffer, Sparring
from verdax.agents.kaggriculture.training.recorded_seats import RecordedSeats, select_seats
from verdax.agents.policy import Weights
from verdax.agents.settings.farm import PAST_VERSIONS, SELF_PLAY, FarmCloning, FarmRunSettings, FarmSettings
from verdax.envs.common.errors import VerdaxError
from verdax.envs.contract import Environment
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.engine.rules import Rules, make_rules
from verdax.envs.kaggriculture.env import Kaggriculture
from verdax.envs.kaggriculture.replays.loading import load_games

_ACCURACY_STAGES = (("days 0-9", 0), ("days 10-19", 10), ("days 20-29", 20))  # names and first days

GhostSeats = Sequence[tuple[Ghosts, int]]  # recordings, each with the seat that its ghost takes


def create_farm_ppo(
    settings: FarmSettings,
    weights: Weights | None = None,
    ghosts: GhostSeats = (),
    policies: TrainingPolicies = NO_POLICIES,
) -> tuple[LeaguePPO, LeagueState]:
    """Return the PPO learner of `settings` and its initial state, which starts from `weights` if given.

    `ghosts` join the opponents that `settings` name. The environment is `AutoReset(Sparring(game))`, or
    `AutoReset(game)` for pure self-play, where `game` is a `PrivilegedGame` if the critic needs one.
    `policies` has the user's classes that the network and the opponents need.
    """
    if settings.reward == "work" and weights is None:
        raise VerdaxError("--reward work cannot teach trading; start from a trained farmer with --init")
    if settings.ppo.anchor_weight and weights is None:
        raise VerdaxError(
            f"--anchor-weight {settings.ppo.anchor_weight} needs a farmer as its anchor; give one with --init"
        )
    policy = create_policy(
        settings.network,
        policies.learner_class,
        accelerated=supports_bfloat16_attention(),
        sharpness=settings.sharpness,
        reward=settings.reward,
    )
    if settings.reward == "work" and isinstance(policy, PolicyAdapter):
        raise VerdaxError("--reward work freezes the built-in market heads, which a whole Policy lacks")
    game_class = PrivilegedGame if has_privileged_critic(settings.network, settings.reward) else Kaggriculture
    game = game_class(_create_rules(settings, policy.unit_count, ghosts), settings.reward)
    env: Environment
    if settings.opponent == (SELF_PLAY,) and not ghosts and settings.replicas == 1:
        env = game
    else:
        env = _create_opponent_env(
            settings, game, ghosts, policies, settings.ppo.environments, settings.replicas
        )

    agent_names = tuple(name for name in settings.opponent if name != SELF_PLAY)
    learner = LeaguePPO.create(env, policy, settings.ppo).replace(
        frozen_heads=MARKET_HEADS if settings.reward == "work" else (),
        opponent_names=(*agent_names, "ghosts") if ghosts else agent_names,
        snapshot_opponent_index=agent_names.index(PAST_VERSIONS) if PAST_VERSIONS in agent_names else None,
        snapshot_capacity=settings.snapshots,
        episode_steps=Configuration.parse(settings.configuration).episode_steps,
        anchor_follows_incumbent=settings.anchor == "promoted",
        min_explained_variance=settings.explained_variance,
    )
    return learner, learner.start(jax.random.key(settings.seed), weights)


def create_farm_cloner(
    settings: FarmCloning,
    weights: Weights | None = None,
    ghosts: GhostSeats = (),
    seats: RecordedSeats = (),
    policies: TrainingPolicies = NO_POLICIES,
) -> tuple[Cloner, CloneState]:
    """Return the cloning learner of `settings` and its initial state, which starts from `weights` if given.

    `ghosts` join a live teacher's opponents. `seats` is the result of `load_demonstration_seats(settings)`.
    `policies` has the user's classes that the network, the teacher and the opponents need.
    """
    policy = create_policy(
        settings.network,
        policies.learner_class,
        accelerated=supports_bfloat16_attention(),
        reward=CLONE_REWARD,
    )
    cloning_settings = settings.bc
    env: Reruns | Sparring
    teacher: Teacher
    if settings.teacher is None:
        prefer_winners = settings.network.version > 1  # so that a version 1 run resumes as it was trained
        env = Reruns.from_seats(seats, cloning_settings.held_out, settings.play_as, prefer_winners)
        teacher = RecordedTeacher()
        cloning_settings = replace(cloning_settings, held_out=env.held_out_environments)
    else:
        for name in settings.opponent:
            if name in (PAST_VERSIONS, SELF_PLAY):
                raise VerdaxError(f"--opponent {name} is for PPO alone")
        rules = _create_rules(settings, policy.unit_count, ghosts)
        env = _create_opponent_env(
            settings, Kaggriculture(rules), ghosts, policies, cloning_settings.environments
        )
        if parameters_path := find_script_parameters(settings.teacher):
            teacher = ScriptTeacher(rules, jax.device_put(load_parameters(parameters_path)))
        else:
            teacher = FarmAgentTeacher(_load_traceable_agent(settings, settings.teacher, rules, policies))
    stages = tuple((name, day * int(env.game.rules.turns_per_day)) for name, day in _ACCURACY_STAGES)
    learner = Cloner.create(env, teacher, policy, cloning_settings, stages)
    return learner, learner.start(jax.random.key(settings.seed), weights)


def load_demonstration_seats(settings: FarmCloning) -> RecordedSeats:
    """Load the recorded seats that `settings` select for cloning. With a live teacher there are none."""
    if bool(settings.games) == (settings.teacher is not None):
        raise VerdaxError("Give either recorded games with --games or a live teacher with --teacher")
    if settings.teacher is not None:
        if settings.winners or settings.player or settings.play_as is not None:
            raise VerdaxError(
                "--player, --play-as and --winners choose among recorded games; give them with --games"
            )
        return ()
    if settings.ghosts or settings.opponent != FarmCloning.opponent:
        raise VerdaxError("Recorded games have their own opponents; drop --opponent and --ghosts")
    return select_seats(load_games(settings.games), settings.player, settings.winners)


def supports_bfloat16_attention() -> bool:
    """Return whether the device has fast bfloat16 and cuDNN's attention: NVIDIA's Ampere or later."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def _create_rules(settings: FarmRunSettings, unit_count: int, ghosts: GhostSeats) -> Rules:
    """Return the rules of `settings`, with enough unit rows for a policy's `unit_count` and all `ghosts`."""
    rules = make_rules(settings.configuration)
    if settings.network.version == 1:  # its checkpoints hold games with as many rows as the ghosts' padding
        unit_counts = [ghost.commands.shape[-1] - rules.max_orders for ghost, _ in ghosts]
    else:
        unit_counts = [count_units(ghost.commands[:, seat], rules) for ghost, seat in ghosts]
    return make_rules(settings.configuration, max_units=max([unit_count, *unit_counts]))


def _create_opponent_env(
    settings: FarmRunSettings,
    game: Kaggriculture,
    ghosts: GhostSeats,
    policies: TrainingPolicies,
    batch_size: int,
    replicas: int = 1,
) -> Sparring:
    """Return `game` against `ghosts` and the opponents in `settings`, if `batch_size` can hold them all."""
    self_play = SELF_PLAY in settings.opponent
    assignment_size = replicas * (2 if self_play else 1)
    if batch_size % assignment_size:
        raise VerdaxError(
            f"environments ({batch_size}) must be a multiple of {assignment_size}: "
            f"replicas ({replicas}), times two seats with self-play"
        )
    min_batch_size = (len(settings.opponent) + bool(ghosts)) * assignment_size
    has_duplicates = len(set(settings.opponent)) < len(settings.opponent)
    if has_duplicates or not 1 <= min_batch_size <= batch_size:
        raise VerdaxError(
            f"opponent ({', '.join(settings.opponent)}) must name each agent once, and at least one; "
            f"environments ({batch_size}) must be at least {min_batch_size}"
        )
    opponents = tuple(
        _load_opponent(settings, name, game.rules, policies)
        for name in settings.opponent
        if name != SELF_PLAY
    )
    ghost_buffer = GhostBuffer.from_ghosts(ghosts, game.rules) if ghosts else None
    return Sparring(game, opponents, ghost_buffer, self_play, replicas)


def _load_opponent(
    settings: FarmRunSettings, name: str, rules: Rules, policies: TrainingPolicies
) -> Remembering:
    if name == PAST_VERSIONS:
        # `LeaguePPO` supplies the active snapshot's weights for each update.
        return NeuralAgent.from_settings(settings, None, policies.learner_class).replace(
            accelerated=supports_bfloat16_attention()
        )
    agent = _load_traceable_agent(settings, name, rules, policies)
    if isinstance(agent, TapeAgent):
        raise VerdaxError(f"--opponent {name} is too large to be checkpointed; give its games as --ghosts")
    return agent


def _load_traceable_agent(
    settings: FarmRunSettings, name: str, rules: Rules, policies: TrainingPolicies
) -> Remembering:
    """Load the agent `name` for `rules`. Raises `VerdaxError` if it cannot run inside a compiled update."""
    if name == NEURAL:
        return load_shipped_agent(settings.neural_version)
    if is_submission_name(name):
        raise VerdaxError(f"{name}: a Kaggle submission cannot run inside training; record its games instead")
    agent = load_agent(name, policies.opponents)
    if isinstance(agent, Planner):
        raise VerdaxError(f"{name}: the planner's solver cannot run inside training; try `script`")
    return bind_agent(agent, rules)
