"""CMA-ES in a run directory, for the script's parameters and for a submission's constants."""

import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from flax import struct
from jaxtyping import Float, UInt

from verdax.agents.runs import Run
from verdax.arena.fixtures import Fixture, fresh_fixtures
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.configuration import Configuration

with warnings.catch_warnings(action="ignore"):  # it warns that it cannot plot without Matplotlib
    import cma

SEARCH_SEEDS = range(2**31, 2**32)  # Kaggle's seeds, and those that users choose, are lower
_NEW_RUN_ADVICE = "continue in a new run that starts from this one"

SearchVector = Float[np.ndarray, " parameter"]
Population = Float[np.ndarray, "candidate parameter"]
Losses = Float[np.ndarray, " candidate"]


class SearchSettings(Protocol):
    """The settings that `Search` reads."""

    @property
    def generations(self) -> int:
        """The number of generations in the whole run."""

    @property
    def spread(self) -> float:
        """The initial standard deviation of the candidates."""

    @property
    def seed(self) -> int:
        """The seed of the candidates."""

    @property
    def ghosts(self) -> Sequence[str]:
        """The paths of the recorded games."""


class _SearchState(struct.PyTreeNode):
    """A checkpoint. Replaying `losses` from the run's seed restores the optimiser's whole state."""

    losses: Float[np.ndarray, "generation candidate"]  # zeros from the checkpoint's generation on
    mean: SearchVector
    ghost_checksum: UInt[np.ndarray, ""]  # of the recorded games' seeds


class Search:
    """A minimiser that starts at `initial_mean`, or resumes at the generation that `run` has saved.

    Call `sample_population` and `finish_generation` in turn. With `is_bounded`, every candidate, and so the
    mean, is in the unit cube. `ghost_fixtures` must be the same whenever the run resumes.
    """

    def __init__(
        self,
        run: Run,
        settings: SearchSettings,
        initial_mean: SearchVector,
        population_size: int,
        ghost_fixtures: Sequence[Fixture],
        is_bounded: bool = False,
    ) -> None:
        rng = np.random.default_rng(settings.seed)
        options = {
            "popsize": population_size,
            "CMA_diagonal": True,  # a full covariance would take far more generations to learn
            "CMA_mirrors": 0,  # else `cma` mirrors a small population, and warns when it is clipped
            "randn": lambda *shape: rng.standard_normal(shape),
            "seed": np.nan,  # do not seed NumPy's global generator
            "verbose": -9,
        }
        self._run, self._is_bounded = run, is_bounded
        self._optimizer = cma.CMAEvolutionStrategy(initial_mean, settings.spread, options)
        self._losses = np.zeros((settings.generations, population_size), np.float32)
        ghost_seeds = [fixture.seed for fixture in ghost_fixtures]
        self._ghost_checksum = np.array(zlib.crc32(repr(ghost_seeds).encode()), np.uint32)
        if run.saved_step:
            self._replay_generations(run.saved_step, settings)
        run.save(self.generation, self._create_state())

    @property
    def generation(self) -> int:
        """The number of finished generations."""
        return self._optimizer.countiter

    @property
    def mean(self) -> SearchVector:
        """The mean of the candidates' distribution, which is the result of the search."""
        return self._optimizer.mean

    def sample_population(self) -> Population:
        """Return the candidates of the next generation."""
        population = np.array(self._optimizer.ask())
        return population.clip(0, 1) if self._is_bounded else population

    def finish_generation(
        self,
        population: Population,
        losses: Losses,
        metrics: dict[str, float],
        describe_mean: Callable[[SearchVector], dict[str, float]] = lambda mean: {},
    ) -> dict[str, float]:
        """Update the distribution with the `losses` of `population`, and save a checkpoint.

        Returns the logged metrics: `metrics`, `spread`, and `describe_mean` of the new mean.
        """
        self._update_distribution(population, losses)
        metrics = metrics | {"spread": float(self._optimizer.stds.mean())} | describe_mean(self.mean)
        self._run.log(self.generation, metrics)
        self._run.save(self.generation, self._create_state())
        return metrics

    def _update_distribution(self, population: Population, losses: Losses) -> None:
        self._losses[self.generation] = losses  # rounds them, so that a replay gets the same values
        self._optimizer.tell(list(population), self._losses[self.generation].tolist())

    def _create_state(self) -> _SearchState:
        return _SearchState(self._losses.copy(), self.mean.astype(np.float32), self._ghost_checksum)

    def _replay_generations(self, generation_count: int, settings: SearchSettings) -> None:
        # A checkpoint from before an extension has fewer rows.
        stored_losses = np.zeros(self._run.get_stored_shape("losses"), np.float32)
        state = self._run.restore(self._create_state().replace(losses=stored_losses))
        if state.ghost_checksum != self._ghost_checksum:
            raise VerdaxError(
                f"--ghosts {' '.join(settings.ghosts)} now holds other games; {_NEW_RUN_ADVICE}"
            )
        for losses in state.losses[:generation_count]:
            self._update_distribution(self.sample_population(), losses)
        if not np.allclose(self.mean, state.mean, atol=1e-3):
            raise VerdaxError(
                f"Another version of `cma` made this run, and {cma.__version__} cannot repeat it; "
                f"{_NEW_RUN_ADVICE}"
            )


def check_search_configuration(configuration: Mapping[str, Any]) -> None:
    """Raise unless `configuration` has valid official keys, and no seed."""
    Configuration.parse(configuration)
    if configuration.get("seed") is not None:
        raise VerdaxError(
            f"configuration sets seed to {configuration['seed']!r}, but each game of a search has its own "
            "seed; remove the key and use --seed"
        )


def sample_fixtures(
    rng: np.random.Generator, game_count: int, configuration: Mapping[str, Any], seeds: range = SEARCH_SEEDS
) -> list[Fixture]:
    """Return `game_count` fixtures with pinned luck, on random `seeds`. A seed's parity selects the seat."""
    return [
        fresh_fixtures(PLAYER_COUNT, seed, pinned=True, configuration=configuration)[seed % PLAYER_COUNT]
        for seed in rng.integers(seeds.start, seeds.stop, game_count).tolist()
    ]
