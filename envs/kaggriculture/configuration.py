"""The official configuration keys, validated against the limits of this engine."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.catalog import PRODUCTS, Item

MONEY_LIMIT = 2**30  # the sum of two amounts below this fits an int32
MAX_TURNS_PER_DAY = 2**11
MAX_DAYS = 2**15 - 1
MAX_BOARD_SIZE = 100
MAX_ORDERS = 1000

_PositiveInt = Annotated[int, Meta(ge=1, le=2**31 - 1)]


class PriceCurve(msgspec.Struct, frozen=True):
    """A product's price as a function of its stock. The fields are the official keys of `marketParams`."""

    base: int | float
    I0: int | float
    T: int | float
    below_func: str
    below_target: int | float
    above_func: str
    above_target: int | float


DEFAULT_PRICE_CURVES = {
    Item.WHEAT: PriceCurve(25, 10_000, 400, "sqrt", 0.8, "log", 0.2),
    Item.CARROT: PriceCurve(35, 10_000, 450, "hinge", 1.0, "sqrt", 0.7),
    Item.TOMATO: PriceCurve(60, 10_000, 200, "hinge", 0.4, "sqrt", 0.6),
    Item.STRAWBERRY: PriceCurve(120, 10_000, 100, "sqrt", 0.7, "linear", 1.6),
    Item.MELON: PriceCurve(250, 10_000, 300, "log", 0.2, "sq", 3.6),
    Item.EGG: PriceCurve(50, 10_000, 332, "hinge", 0.4, "log", 0.2),
    Item.MILK: PriceCurve(160, 10_000, 122, "sqrt", 0.6, "linear", 1.6),
    Item.WOOL: PriceCurve(200, 10_000, 105, "log", 0.2, "sq", 3.2),
    Item.FERTILIZER: PriceCurve(100, 10_000, 200, "linear", 0.4, "linear", 0.4),
}


class Configuration(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """Every official key except `seed`, which belongs to a game rather than to its rules."""

    episode_steps: _PositiveInt = 720
    board_size: Annotated[int, Meta(ge=4, le=MAX_BOARD_SIZE)] = 10
    starting_money: Annotated[int, Meta(ge=0, lt=MONEY_LIMIT)] = 3000
    max_market_orders_per_turn: Annotated[int, Meta(ge=1, le=MAX_ORDERS)] = 10
    turns_per_day: Annotated[int, Meta(ge=1, le=MAX_TURNS_PER_DAY)] = 24
    shed_capacity: Annotated[int, Meta(ge=1)] = 100
    weed_spawn_chance: Annotated[float, Meta(ge=0)] = 0.005
    town_shop_unlock_interval: _PositiveInt = 3
    town_shop_sell_interval: _PositiveInt = 4
    town_center_sell_interval: _PositiveInt = 24
    farm_hand_cost_mult: Annotated[int, Meta(ge=0)] = 1
    market_params: dict[str, Any] = {}
    # These three configure Kaggle's runner and do not affect the rules.
    act_timeout: Annotated[float, Meta(ge=0)] = 1.0
    run_timeout: Annotated[float, Meta(ge=0)] = 1200.0
    max_log_length: int | None = None

    def __post_init__(self) -> None:
        if self.day_count > MAX_DAYS:
            raise ValueError(
                f"episodeSteps / turnsPerDay must be at most {MAX_DAYS} days, not {self.day_count}"
            )
        self.get_price_curves()  # validates marketParams

    def __hash__(self) -> int:
        # The default hash would fail on `market_params`, which is a dict.
        return hash((self.episode_steps, self.board_size, self.starting_money))

    @classmethod
    def parse(cls, official: Mapping[str, Any] | None = None) -> "Configuration":
        """Validate the `official` configuration dict. A value of None selects the default, as officially."""
        if not isinstance(official, Mapping | None):
            raise VerdaxError(f"configuration must be a dict of official keys, not {official!r}")
        given = {key: value for key, value in (official or {}).items() if key != "seed" and value is not None}
        try:
            values = msgspec.to_builtins(given, enc_hook=_to_python_scalar)
            return msgspec.convert({key: _to_int_if_integral(value) for key, value in values.items()}, cls)
        except (msgspec.ValidationError, TypeError) as error:
            raise VerdaxError(f"Invalid configuration: {error}") from None

    def to_official(self) -> dict[str, Any]:
        """Return the official configuration dict, without the keys whose value is None."""
        return {key: value for key, value in msgspec.to_builtins(self).items() if value is not None}

    @property
    def transition_count(self) -> int:
        """The number of calls of `step` in a game."""
        return max(1, self.episode_steps - 1)

    @property
    def day_count(self) -> int:
        """The number of days that begin in a game."""
        return self.transition_count // self.turns_per_day + 1

    def resolve_market_params(self) -> dict[str, dict[str, Any]]:
        """Return the default curves with `market_params` applied, as official observations show them."""
        resolved = {item.name: msgspec.structs.asdict(DEFAULT_PRICE_CURVES[item]) for item in PRODUCTS}
        for name, parameters in resolved.items():
            if isinstance(overrides := self.market_params.get(name), dict):
                parameters.update(overrides)
        return resolved

    def get_price_curves(self) -> tuple[PriceCurve, ...]:
        """Return the validated price curve of each product."""
        curves = []
        for name, parameters in self.resolve_market_params().items():
            try:
                curve = msgspec.convert(parameters, PriceCurve)
            except msgspec.ValidationError as error:
                raise ValueError(f"marketParams of {name}: {error}") from None
            if not curve.T > 0:  # also rejects NaN
                raise ValueError(f"marketParams of {name}: T must be positive, not {curve.T}")
            if not isinstance(_to_int_if_integral(curve.I0), int):
                raise ValueError(f"marketParams of {name}: I0 must be an integer, not {curve.I0}")
            curves.append(curve)
        return tuple(curves)

    def get_opening_stock(self) -> list[float]:
        """Return the market's initial stock of each product."""
        return [curve.I0 for curve in self.get_price_curves()]


def _to_int_if_integral(value: Any) -> Any:
    """Convert 10.0 to 10. JSON Schema, which validates the official configuration, accepts both."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _to_python_scalar(value: Any) -> Any:
    """Convert a NumPy or JAX scalar."""
    if not hasattr(value, "item"):
        raise TypeError(f"{value!r} is not a JSON value")
    return value.item()
