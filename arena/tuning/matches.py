"""The games of `train.py tune`: those of each generation, and the separate ones of the final test."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from verdax.agents.common.user_classes import ClassSources
from verdax.arena.experiments.search import SEARCH_SEEDS, sample_fixtures
from verdax.arena.fixtures import Fixture, recorded_fixtures
from verdax.arena.games import MatchResults, Player, RecordedPlayer, attach_ghosts
from verdax.arena.host import load_player
from verdax.arena.submissions import Submission
from verdax.arena.tuning.settings import ORIGINAL, SubmissionTuning
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.replays.loading import load_games

TEST_SEEDS = range(SEARCH_SEEDS.stop, 2 * SEARCH_SEEDS.stop)
_HELD_OUT_DIVISOR = 3  # the test gets one in this many recorded seeds


class PlannedMatch(NamedTuple):
    """An opponent, and the games to play against it."""

    name: str
    opponent: Player
    fixtures: list[Fixture]


class MatchPlanner:
    """Loads the opponents and recorded games of `settings`. `original` is the untuned submission.

    `policy` names the user's classes that the opponents' run directories need.
    """

    def __init__(self, settings: SubmissionTuning, original: Submission, policy: ClassSources = None) -> None:
        self._settings = settings
        names = settings.opponent or (() if settings.ghosts else (ORIGINAL,))
        self._opponents = {
            name: original if name == ORIGINAL else load_player(name, settings.time_bank, policy)
            for name in names
        }
        self.ghost_fixtures: list[Fixture] = []
        self._held_out_seeds: set[int] = set()
        if settings.ghosts:
            # Recorded games keep their configuration, so it must be theirs if no other games are played.
            configuration = None if names else settings.configuration
            recordings = load_games(settings.ghosts)
            fixtures = recorded_fixtures(recordings, settings.player, configuration=configuration)
            seeds = sorted({fixture.seed for fixture in fixtures})
            if len(seeds) < 2:
                raise VerdaxError(
                    f"--ghosts {' '.join(settings.ghosts)} has games of one seed only; "
                    "the search and the final test each need their own"
                )
            shuffled_indices = np.random.default_rng(settings.seed).permutation(len(seeds))
            self._held_out_seeds = {seeds[index] for index in shuffled_indices[::_HELD_OUT_DIVISOR]}
            self.ghost_fixtures = attach_ghosts(fixtures)

    def plan_generation(self, generation: int) -> list[PlannedMatch]:
        """Return the matches that every candidate of `generation` plays."""
        return self._plan_matches(generation, self._settings.games, is_test=False)

    def plan_test(self, generation: int) -> list[PlannedMatch]:
        """Return the matches of the test after `generation`. No generation has any of their seeds."""
        return self._plan_matches(generation, self._settings.test_games, is_test=True)

    def _plan_matches(self, generation: int, game_count: int, is_test: bool) -> list[PlannedMatch]:
        settings, seeds = self._settings, TEST_SEEDS if is_test else SEARCH_SEEDS
        rng = np.random.default_rng([settings.seed, generation, is_test])
        matches = [
            PlannedMatch(name, opponent, sample_fixtures(rng, game_count, settings.configuration, seeds))
            for name, opponent in self._opponents.items()
        ]
        if self.ghost_fixtures:
            pool = [game for game in self.ghost_fixtures if (game.seed in self._held_out_seeds) == is_test]
            fixtures = [pool[index] for index in rng.permutation(len(pool))[:game_count]]
            matches.append(PlannedMatch("ghosts", RecordedPlayer.GHOST, fixtures))
        return matches


def count_games(matches: Sequence[PlannedMatch]) -> int:
    """Return the number of games in all of `matches`."""
    return sum(len(match.fixtures) for match in matches)


def compute_scores(results: MatchResults, rivalry: float) -> Float[np.ndarray, " game"]:
    """Return the first player's money minus `rivalry` times the second's."""
    return results.money[:, 0] - rivalry * results.money[:, 1]


def list_failure_causes(all_results: Sequence[MatchResults]) -> list[str]:
    """Return the cause of the first player's failure in each game that has one."""
    return [
        failure.cause
        for results in all_results
        for (_, side), failure in sorted(results.failures.items())
        if side == 0
    ]
