"""Building the farm's training runs from their settings: initial weights, recorded games and the judge."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from verdax.agents.common.user_classes import ClassSource, ClassSources, MissingClassError
from verdax.agents.kaggriculture.network.farmer import NeuralAgent, load_neural_agent
from verdax.agents.kaggriculture.network.policy import FarmPolicy
from verdax.agents.kaggriculture.network.presets import create_policy
from verdax.agents.kaggriculture.network.shapes import check_policy_class, get_weight_shapes
from verdax.agents.kaggriculture.network.user_policies import (
    TrainingPolicies,
    import_policies,
    require_policy_class,
)
from verdax.agents.kaggriculture.roster import find_script_parameters
from verdax.agents.kaggriculture.training.demonstrations import is_held_out
from verdax.agents.kaggriculture.training.factory import (
    GhostSeats,
    create_farm_cloner,
    create_farm_ppo,
    load_demonstration_seats,
)
from verdax.agents.kaggriculture.training.recorded_seats import RecordedSeats, rank_players, select_seats
from verdax.agents.policy import Weights
from verdax.agents.settings.farm import FarmCloning, FarmRunSettings, FarmSettings, NetworkSettings
from verdax.agents.storage.experiments import checksum_arrays, checksum_json
from verdax.agents.storage.run_names import parse_run_name
from verdax.agents.storage.run_settings import read_settings
from verdax.arena.experiments.evaluators import create_farm_judge
from verdax.arena.experiments.training_setup import TrainingSetup
from verdax.arena.fixtures import Fixture, check_recorded_configuration
from verdax.arena.games import attach_ghosts
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.replays.loading import load_games
from verdax.envs.kaggriculture.replays.recordings import Recording
from verdax.envs.kaggriculture.replays.sources import log_skipped_input, reject_input

_MIN_HELD_OUT_SEATS = 32  # with fewer, a clone is evaluated against agents

SettingsT = TypeVar("SettingsT", bound=FarmRunSettings)


def build_ppo_setup(
    settings: FarmSettings,
    resumed_directory: Path | None,
    policy: ClassSource | None = None,
    opponent_policy: ClassSources = None,
) -> TrainingSetup:
    """Build the run of `train.py ppo kaggriculture`. `resumed_directory` is None for a new run.

    `policy` is the user's class to train, and `opponent_policy` has any others that the opponents need.
    """
    given_configuration = settings.configuration
    policies = TrainingPolicies.from_sources(policy, opponent_policy)
    settings, weights = _resolve_network(_normalize_configuration(settings), resumed_directory, policies)
    ghost_seats, judge_seats = _load_ghost_seats(settings, given_configuration)
    settings = _record_games_checksum(settings, ghost_seats, resumed_directory)

    opponents, evaluation_seats = _select_evaluation_opponents(settings, ghost_seats, judge_seats)
    with _suggest_opponent_policy():
        judge = create_farm_judge(settings, opponents, evaluation_seats, policies=policies)
        learner, initial_state = create_farm_ppo(settings, weights, _extract_ghosts(ghost_seats), policies)
    return TrainingSetup(settings, learner, initial_state, judge)


def build_cloning_setup(
    settings: FarmCloning,
    resumed_directory: Path | None,
    policy: ClassSource | None = None,
    opponent_policy: ClassSources = None,
) -> TrainingSetup:
    """Build the run of `train.py bc kaggriculture`. The arguments are as in `build_ppo_setup`."""
    given_configuration = settings.configuration
    policies = TrainingPolicies.from_sources(policy, opponent_policy)
    settings, weights = _resolve_network(_normalize_configuration(settings), resumed_directory, policies)
    is_conditioned = isinstance(create_policy(settings.network, policies.learner_class), FarmPolicy)
    if settings.play_as and not is_conditioned:
        raise VerdaxError("--play-as needs the built-in heads; for a whole Policy, give --player instead")
    demonstration_seats = load_demonstration_seats(settings)
    check_recorded_configuration(_list_games(demonstration_seats), given_configuration)
    ghost_seats, judge_seats = _load_ghost_seats(settings, given_configuration)
    settings = _record_games_checksum(settings, [*demonstration_seats, *ghost_seats], resumed_directory)

    judge_selects_player = is_conditioned and not settings.play_as and settings.network.version > 1
    player_labels = rank_players(demonstration_seats) if judge_selects_player else ()
    opponents, evaluation_seats = _select_evaluation_opponents(
        settings, ghost_seats, judge_seats, demonstration_seats
    )
    with _suggest_opponent_policy():
        judge = create_farm_judge(settings, opponents, evaluation_seats, player_labels, policies)
        ghosts = _extract_ghosts(ghost_seats)
        learner, initial_state = create_farm_cloner(settings, weights, ghosts, demonstration_seats, policies)
    return TrainingSetup(settings, learner, initial_state, judge)


def checksum_teacher(
    teacher: str, policy: ClassSource | None = None, opponent_policy: ClassSources = None
) -> str | None:
    """Return the checksum of the script parameters or the weights that `teacher` names, or else None."""
    if parameters_file := find_script_parameters(teacher):
        return checksum_json(parameters_file)
    if parse_run_name(teacher):
        policies = TrainingPolicies.from_sources(policy, opponent_policy)
        return checksum_arrays(load_neural_agent(teacher, policies.opponents).weights)
    return None


def _normalize_configuration(settings: SettingsT) -> SettingsT:
    """Validate `settings.configuration`, and drop its default values so that equal rules compare equal."""
    if (seed := settings.configuration.get("seed")) is not None:
        raise VerdaxError(f"configuration sets seed to {seed!r}, but a run plays many seeds; use --seed")
    values, defaults = (
        Configuration.parse(settings.configuration).to_official(),
        Configuration().to_official(),
    )
    changed_values = {key: value for key, value in values.items() if value != defaults.get(key)}
    return replace(settings, configuration=changed_values)


def _resolve_network(
    settings: SettingsT, resumed_directory: Path | None, policies: TrainingPolicies
) -> tuple[SettingsT, Weights | None]:
    """Return `settings` with the network of `init` or of `policies`, and the weights of `init`, if any.

    A resumed run gets zero weights, which it then restores.
    """
    stored = read_settings(resumed_directory, type(settings)) if resumed_directory else settings
    learner_policies = import_policies(policies.learner)
    stored_class = require_policy_class(resumed_directory or "The run", stored.network, learner_policies)
    # The stored name is kept, since the same class may now be named by another path.
    class_name = stored.network.policy_class or (policies.learner.name if policies.learner else None)
    if resumed_directory and class_name and not stored_class:
        raise _create_built_in_error(resumed_directory, class_name)
    network, weights = replace(settings.network, policy_class=class_name), None

    if settings.init:
        if resumed_directory:
            shapes = get_weight_shapes(stored.network, None, stored_class, stored.configuration)
            zero_weights = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
            agent = NeuralAgent.from_settings(stored, zero_weights, stored_class)
        else:
            agent = load_neural_agent(settings.init, learner_policies)
        if class_name and not agent.policy_class:
            raise _create_built_in_error(f"--init {settings.init}", class_name)
        derived_fields: dict[str, Any] = {
            "version": agent.network.version,
            "policy_class": agent.network.policy_class,
        }
        if replace(network, **derived_fields) not in (NetworkSettings(**derived_fields), agent.network):
            raise VerdaxError(
                f"--init {settings.init} has another network; drop --preset, --raw, --width and --depth"
            )
        network, weights = agent.network, agent.weights
        if isinstance(settings, FarmSettings):
            settings = replace(settings, samples=agent.samples)

    if policies.learner:
        reward = settings.reward if isinstance(settings, FarmSettings) else None
        check_policy_class(network, reward, policies.learner.value, settings.configuration)
    return replace(settings, network=network), weights


def _create_built_in_error(source: object, class_name: str) -> VerdaxError:
    return VerdaxError(
        f"{source} has the built-in network, not --policy {class_name}; "
        "give the class of an opponent or a teacher with --opponent-policy"
    )


@contextmanager
def _suggest_opponent_policy() -> Iterator[None]:
    """Complete the error for an opponent's or a teacher's class, since --policy also selects the learner."""
    try:
        yield
    except MissingClassError as error:
        raise VerdaxError(f"{error} to train that class too, or else give it as --opponent-policy") from None


def _record_games_checksum(
    settings: SettingsT, seats: RecordedSeats, resumed_directory: Path | None
) -> SettingsT:
    """Return `settings` with the checksum of `seats`, which must equal that of a resumed run."""
    checksum = 0
    for game, seat in seats:
        checksum = zlib.crc32(f"{game.seed} {seat}".encode(), checksum)
        # The checksum is stored, so it excludes the padding, which a later release may change.
        checksum = zlib.crc32(game.commands[game.commands != 0].data, checksum)
    if resumed_directory and read_settings(resumed_directory, type(settings)).checksum != checksum:
        raise VerdaxError(
            f"{resumed_directory} holds a run that began with other recorded games; choose another directory"
        )
    return replace(settings, checksum=checksum)


def _select_evaluation_opponents(
    settings: FarmRunSettings,
    ghost_seats: RecordedSeats,
    judge_seats: RecordedSeats,
    demonstration_seats: RecordedSeats = (),
) -> tuple[Sequence[str], RecordedSeats]:
    """Return the agents and the recorded seats that checkpoints are evaluated against.

    By default they are the opponents of training, or with demonstrations those of the held-out games.
    """
    if settings.judge_opponent or settings.judge_ghosts:
        return settings.judge_opponent, judge_seats
    configuration = Configuration.parse(settings.configuration)
    held_out_opponents = [
        (game, 1 - seat)
        for game, seat in demonstration_seats
        if is_held_out(game) and _is_complete_game(game, configuration)
    ]
    if len(held_out_opponents) >= _MIN_HELD_OUT_SEATS:
        return (), held_out_opponents
    return settings.opponent, ghost_seats


def _load_ghost_seats(
    settings: FarmRunSettings, given_configuration: Mapping[str, Any]
) -> tuple[RecordedSeats, RecordedSeats]:
    """Load the seats of `ghosts` and of `judge_ghosts`. Unusable games are skipped, unless no other remains.

    A game that conflicts with a key of `given_configuration` is an error.
    """
    if settings.ghost_player and not (settings.ghosts or settings.judge_ghosts):
        raise VerdaxError(
            f"--ghost-player needs recorded games to find {settings.ghost_player[0]!r} in; "
            "give them with --ghosts or --judge-ghosts"
        )
    configuration = Configuration.parse(settings.configuration)
    rules_name = "the rules of --configuration" if settings.configuration else "default rules"

    def load_seats(paths: Sequence[str]) -> RecordedSeats:
        seats = select_seats(load_games(paths), settings.ghost_player) if paths else ()
        games = _list_games(seats)
        check_recorded_configuration(games, given_configuration)
        unusable_games = [game for game in games if not _is_complete_game(game, configuration)]
        for game in unusable_games:
            message = f"{game.name}: a ghost for training needs a whole game by {rules_name}"
            reject_input(message, len(unusable_games) == len(games), log_skipped_input)
        return [(game, seat) for game, seat in seats if game not in unusable_games]

    return load_seats(settings.ghosts), load_seats(settings.judge_ghosts)


def _is_complete_game(game: Recording, configuration: Configuration) -> bool:
    return game.configuration == configuration and len(game.commands) == configuration.transition_count


def _list_games(seats: RecordedSeats) -> list[Recording]:
    return list(dict.fromkeys(game for game, _ in seats))


def _extract_ghosts(seats: RecordedSeats) -> GhostSeats:
    """Replay each distinct game of `seats` once, and pair its ghosts with each of its seats."""
    games = _list_games(seats)
    fixtures = [Fixture(game.seed, 0, game.configuration, pinned=True, recording=game) for game in games]
    ghosts_by_game = {
        fixture.recording: fixture.ghosts for fixture in attach_ghosts(fixtures) if fixture.ghosts
    }
    return [(ghosts_by_game[game], seat) for game, seat in seats]
