"""Drawing one state on the host: both farms and the town's shops."""

import math
import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from verdax.envs.common.rendering import Picture, format_batch_suffix, has_concrete_arrays
from verdax.envs.kaggriculture.bitfields import KIND
from verdax.envs.kaggriculture.catalog import NO_SHOP, PLAYER_COUNT, SHOPS, SPECIES, Kind

if TYPE_CHECKING:  # `State` imports this module, to display itself in a notebook
    from verdax.envs.kaggriculture.engine.rules import Rules
    from verdax.envs.kaggriculture.state import State

KIND_COLORS = {
    Kind.WHEAT: "#e9c94b",
    Kind.CARROT: "#f2913d",
    Kind.TOMATO: "#dd4b39",
    Kind.STRAWBERRY: "#f48fb9",
    Kind.MELON: "#55b15f",
    Kind.GOOSE: "#6ec6e8",
    Kind.COW: "#9b7653",
    Kind.SHEEP: "#ab94e0",
    Kind.EMPTY: "#f3ead6",
    Kind.LOCKED: "#cfd2d4",
    Kind.WEED: "#4b5a2c",
    Kind.COOP: "#d5e7ee",
    Kind.PASTURE: "#d3e6bb",
}
# In the order of PRODUCTS. Each has the colour of its species, except fertiliser, which has none.
PRODUCT_COLORS = (*(KIND_COLORS[kind] for kind in SPECIES), "#5c6370")

_MAX_LABELLED_BOARD_SIZE = 12
_BASE_MARKER = {"ls": "", "color": "#14213d", "mec": "white", "mew": 0.8}
_MARKER_STYLES = {
    "Farmer": _BASE_MARKER | {"marker": "*", "ms": 14},
    "Hand": _BASE_MARKER | {"marker": "o", "ms": 7},
    "Shed": _BASE_MARKER | {"marker": "p", "ms": 12, "color": "#8c1c13"},
}


def render_farm_state(state: "State", rules: "Rules | None" = None) -> Picture:
    """Return a picture of the first game in `state`. Without `rules`, planned shops are listed too."""
    game = get_first_game(state)
    if rules is None:
        heading, shops = "Shops, open or planned", game.shops
    else:
        open_count = int(game.day) // int(rules.shop_opening_interval)
        heading, shops = "Shops", game.shops[:open_count]
    shop_list = ", ".join(name.replace(" ", "\N{NO-BREAK SPACE}") for name in get_shop_names(shops))
    subtitle = textwrap.fill(f"{heading}: {shop_list or 'none yet'}", 90)
    title = f"Day {game.day}, hour {game.hour}{format_batch_suffix(state.step.shape)}"

    def draw_figure(figure: Any) -> None:
        figure.suptitle(f"{title}\n{subtitle}", size=11)
        for player, axes in enumerate(figure.subplots(1, PLAYER_COUNT)):
            draw_farm(axes, game, player, f"Player {player}")
        add_legend(figure)

    return Picture((8.6, 5.8), draw_figure)


def is_drawable(state: "State") -> bool:
    """Return whether `state` holds concrete games, which a result of `jax.tree.map` may not."""
    return has_concrete_arrays(state) and state.tiles.ndim == state.step.ndim + 2


def get_first_game(state: "State") -> "State":
    """Return the first game of `state` as NumPy arrays, whether its batch axes lead or trail."""
    leading_count = state.player_axis
    trailing_count = state.step.ndim - leading_count
    index = (0,) * leading_count + (...,) + (0,) * trailing_count
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], state)


def format_label(name: str) -> str:
    """Format the catalog constant `name` for display: "PET_CAFE" becomes "Pet cafe"."""
    return name.replace("_", " ").capitalize()


def get_shop_names(shops: Iterable[int]) -> list[str]:
    """Return the display name for each shop index in `shops`, skipping NO_SHOP."""
    return [format_label(list(SHOPS)[shop]) for shop in shops if shop != NO_SHOP]


def draw_farm(axes: Any, game: "State", player: int, title: str) -> None:
    """Draw the farm of `player` in the unbatched `game` on the matplotlib `axes`.

    Crops fill their tiles, and animals are discs on their pens.
    """
    from matplotlib.colors import to_rgb
    from matplotlib.patches import Circle

    size = math.isqrt(len(game.tiles))
    kinds = [Kind(value) for value in KIND.get(np.asarray(game.tiles)[:, player])]
    pens = {kind: Kind(species.pen) for kind, species in SPECIES.items() if species.pen}
    tile_colors = np.reshape([to_rgb(KIND_COLORS[pens.get(kind, kind)]) for kind in kinds], (size, size, 3))
    edges = np.arange(size + 1) - 0.5
    axes.pcolormesh(edges, edges, tile_colors, edgecolors="white", lw=0.5)
    for (y, x), kind in zip(np.ndindex(size, size), kinds, strict=True):
        if kind in pens:
            axes.add_patch(Circle((x, y), 0.43, fc=KIND_COLORS[kind]))
        if kind in SPECIES and size <= _MAX_LABELLED_BOARD_SIZE:
            axes.text(x, y, format_label(kind.name)[:2], ha="center", va="center_baseline", size=8)

    # Units are drawn in a corner of their tile, so that its label stays readable.
    rows, columns = np.divmod(np.asarray(game.positions)[: game.units[player], player], size)
    axes.plot(columns[1:] - 0.3, rows[1:] - 0.3, **_MARKER_STYLES["Hand"])
    axes.plot(columns[0] - 0.3, rows[0] - 0.3, **_MARKER_STYLES["Farmer"])
    axes.plot(size // 2 - 0.5, size // 2 - 0.5, **_MARKER_STYLES["Shed"])
    ticks = range(0, size, math.ceil(size / _MAX_LABELLED_BOARD_SIZE))
    axes.set(xlabel="x (tiles)", ylabel="y (tiles)", xticks=ticks, yticks=ticks, aspect=1)
    axes.set(title=f"{title}: ${int(game.money[player]):,}", ylim=(edges[-1], edges[0]))
    axes.spines[:].set_visible(False)


def add_legend(figure: Any) -> None:
    """Add the legend for `draw_farm` to the bottom of the matplotlib `figure`."""
    from matplotlib.lines import Line2D

    styles = {format_label(kind.name): _get_legend_style(kind) for kind in Kind} | _MARKER_STYLES
    handles = [Line2D([], [], label=label, **style) for label, style in styles.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=8, columnspacing=0.8, handletextpad=0.1)


def _get_legend_style(kind: Kind) -> dict[str, Any]:
    is_animal = kind in SPECIES and SPECIES[kind].pen
    return {"ls": "", "marker": "o" if is_animal else "s", "ms": 11, "color": KIND_COLORS[kind]}
