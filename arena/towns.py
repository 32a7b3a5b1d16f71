"""The relation between seeds, towns and money. A town is the sequence of shops that open in a game."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from verdax.arena.games import MatchResults
from verdax.arena.match import average_by_seed
from verdax.arena.pages import Page
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.catalog import MAX_SHOPS, SHOPS
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.luck import pinned_luck
from verdax.envs.kaggriculture.rendering import get_shop_names

DEFAULT_SEED_RANGE = range(100_000)


def seeds_that_gave(results: MatchResults, shops: Sequence[str]) -> list[int]:
    """Return the seeds in `results` whose town began with `shops`.

    With official luck, a seed gives that town again only if the players repeat their actions.
    """
    has_shops = (results.shops[:, : len(shops)] == _get_shop_indices(shops)).all(axis=1)
    return list(dict.fromkeys(fixture.seed for fixture in itertools.compress(results.fixtures, has_shops)))


def pinned_seeds(shops: Sequence[str], count: int, seed_range: range = DEFAULT_SEED_RANGE) -> list[int]:
    """Return the first `count` seeds in `seed_range` whose town begins with `shops` under pinned luck."""
    shop_indices, configuration = _get_shop_indices(shops), Configuration()

    def has_shops(seed: int) -> bool:
        return pinned_luck(configuration, seed).shops[: len(shops)].tolist() == shop_indices

    seeds = list(itertools.islice(filter(has_shops, seed_range), count))
    if len(seeds) < count:
        raise VerdaxError(
            f"Only {len(seeds):,} of {len(seed_range):,} seeds give shops={shops!r}, but count is {count:,}; "
            "request fewer shops"
        )
    return seeds


def explained_by_shops(results: MatchResults, first: int = MAX_SHOPS) -> float:
    """Return the fraction of the variance in both players' money that the `first` shops explain.

    It is the adjusted R² of a linear model over the seeds of `results`, with one coefficient for each shop
    at each position in the order of opening.
    """
    one_hot_shops = results.shops[:, :first, None] == np.arange(len(SHOPS))  # [game, position, shop]
    features = one_hot_shops.reshape(len(results.shops), -1)
    money = average_by_seed(results, results.money.sum(axis=1))
    seed_count = len(money)
    design = np.transpose([np.ones(seed_count), *(average_by_seed(results, column) for column in features.T)])
    coefficients, _, rank, _ = np.linalg.lstsq(design, money)
    if seed_count <= rank or not money.var():
        raise VerdaxError(
            f"The seeds in `results` ({seed_count:,}) are too few, or too similar in money, "
            f"to estimate the effect of first={first} shops"
        )
    residual_variance = ((money - design @ coefficients) ** 2).sum() / (seed_count - rank)
    return float(1 - residual_variance / money.var(ddof=1))


def towns_page(title: str, matches: Mapping[str, MatchResults], shown: int = 4) -> Page:
    """Create a page with the first `shown` shops of game 0 in each of `matches`, which are keyed by label."""
    table = [["Game", *(f"Shop {position + 1}" for position in range(shown))]]
    for label, results in matches.items():
        padded_names = get_shop_names(results.shops[0]) + [""] * shown
        table.append([label, *padded_names[:shown]])
    return Page(title, [table])


def _get_shop_indices(shops: Sequence[str]) -> list[int]:
    if len(shops) > MAX_SHOPS or not set(shops) <= set(SHOPS):
        raise VerdaxError(f"`shops` must list up to {MAX_SHOPS} of {', '.join(SHOPS)}, not {shops!r}")
    return [list(SHOPS).index(name) for name in shops]
