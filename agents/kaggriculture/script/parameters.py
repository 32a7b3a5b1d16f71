"""The script's parameters: a build plan, and heuristics for field work and trading."""

from typing import Annotated, NamedTuple, get_type_hints

from jax import Array
from jaxtyping import Float

from verdax.envs.kaggriculture.catalog import CROPS, PRODUCTS, SPECIES

PLAN_DAYS = 30
NEVER = 1000  # the day of a purchase that is never made, and the upper bound of every value in a plan
MAX_STEPS = 200  # bounds a heuristic's magnitude, in tuning steps, so that int32 sums do not overflow


class BuildPlan(NamedTuple):
    """What to build on each day. The last day's row also applies to all later days."""

    land: Float[Array, " purchase"]  # the day from which each further quadrant is bought; 6.5 is noon
    hands: Float[Array, " day"]  # the maximum number to hire
    stock: Float[Array, "day kind"]  # the target tile count of each crop and animal


class HeuristicSpec(NamedTuple):
    """The tuning step and the shape of one heuristic."""

    step: float  # the smallest significant change, which is the unit of tuning
    entry_names: tuple[str, ...] = ()  # empty for a scalar


_CROPS = tuple(crop.name for crop in CROPS)
_KINDS = tuple(kind.name for kind in SPECIES)
_PRODUCTS = tuple(product.name for product in PRODUCTS)


class Heuristics(NamedTuple):
    """The weights and thresholds of the script's decisions.

    `low_cash_` fields apply while cash limits the farm, and `last_day_` fields on the last day. The field
    order defines the search vector of stored tuning runs, so it must not change.
    """

    # The farm is low on cash before `low_cash_end_day`, while its money is below `low_cash_threshold`.
    low_cash_end_day: Annotated[Array, HeuristicSpec(1)]
    low_cash_threshold: Annotated[Array, HeuristicSpec(600)]

    # --- Task values, in dollars or as fractions of a price ---
    turn_cost: Annotated[Array, HeuristicSpec(2)]
    visit_cost: Annotated[Array, HeuristicSpec(4)]  # the value that a tile needs to be worth the walk
    # The lower bound of a growing item's value, per day left, for at most 10 days.
    min_item_value_per_day: Annotated[Array, HeuristicSpec(1, _PRODUCTS)]
    backlog_fraction: Annotated[Array, HeuristicSpec(0.25)]  # of the farm's stock, sold before a new item
    upkeep_feed: Annotated[Array, HeuristicSpec(0.15)]  # wheat per day to keep an animal
    upkeep_work_cost: Annotated[Array, HeuristicSpec(6)]  # dollars per day to keep an animal
    feeding_credit: Annotated[Array, HeuristicSpec(0.15)]  # wheat that feeding today saves tomorrow
    fertilizer_cost_factor: Annotated[Array, HeuristicSpec(0.15)]
    wheat_harvest_yield: Annotated[Array, HeuristicSpec(0.5)]  # the yield at which wheat is harvested
    low_cash_wheat_harvest_yield: Annotated[Array, HeuristicSpec(0.7)]
    early_harvest_gain: Annotated[Array, HeuristicSpec(0.015)]  # from a harvest that could be postponed
    low_cash_early_harvest_gain: Annotated[Array, HeuristicSpec(0.1)]
    sowing_value: Annotated[Array, HeuristicSpec(15, _CROPS)]  # doubled while low on cash
    # After the animals, the crops with the highest priority get the tiles nearest to the shed.
    crop_placement_priority: Annotated[Array, HeuristicSpec(1, _CROPS)]
    animal_placement_value: Annotated[Array, HeuristicSpec(50)]

    # --- Hiring, in turns ---
    walk_turns: Annotated[Array, HeuristicSpec(0.12)]  # per tile
    sowing_turns: Annotated[Array, HeuristicSpec(0.5)]  # per free tile whose seed is not yet bought
    delivery_turns: Annotated[Array, HeuristicSpec(0.1)]  # per item that would overflow the shed at night
    overhead_turns: Annotated[Array, HeuristicSpec(0.6)]  # per unit and day, spent on no task
    low_cash_overhead_turns: Annotated[Array, HeuristicSpec(1.2)]
    last_day_overhead_turns: Annotated[Array, HeuristicSpec(1)]
    turn_value: Annotated[Array, HeuristicSpec(3)]  # the maximum wage per turn, in dollars, at day start
    late_turn_value: Annotated[Array, HeuristicSpec(3)]  # the same, later in the day
    # Above this fraction of all units' turns, the least valuable tasks are dropped.
    max_utilization: Annotated[Array, HeuristicSpec(0.08)]
    utilization_overhead_turns: Annotated[Array, HeuristicSpec(1)]  # `overhead_turns` for that limit

    # --- Routing: terms of a tile's score, in steps of walking ---
    shed_distance_penalty: Annotated[Array, HeuristicSpec(0.15)]  # per step between tile and shed
    last_day_shed_distance_penalty: Annotated[Array, HeuristicSpec(0.2)]
    value_weight: Annotated[Array, HeuristicSpec(0.1)]  # per $100 of the tile's value
    value_cap: Annotated[Array, HeuristicSpec(60)]  # dollars; the most that the two value weights count
    late_value_weight: Annotated[Array, HeuristicSpec(0.04)]  # per $100 and hour after `late_hour`
    late_hour: Annotated[Array, HeuristicSpec(2)]
    high_value_weight: Annotated[Array, HeuristicSpec(1)]  # per $1,000 of value above $512
    # Per adjacent tile with tasks, so that no isolated tile is left for last.
    adjacent_task_penalty: Annotated[Array, HeuristicSpec(0.08)]
    occupied_tile_penalty: Annotated[Array, HeuristicSpec(0.8)]  # if any unit stands on the tile
    current_tile_bonus: Annotated[Array, HeuristicSpec(0.8)]  # if the bidding unit stands on it
    feeding_bonus: Annotated[Array, HeuristicSpec(0.3)]
    collecting_bonus: Annotated[Array, HeuristicSpec(0.3)]
    animal_placement_bonus: Annotated[Array, HeuristicSpec(0.7)]
    # The distance from the centre of a unit's sector, in sectors, up to which there is no penalty.
    sector_tolerance: Annotated[Array, HeuristicSpec(0.15)]
    sector_distance_penalty: Annotated[Array, HeuristicSpec(0.4)]  # per sector beyond that tolerance
    sector_penalty_cap: Annotated[Array, HeuristicSpec(1)]
    missing_feed_penalty: Annotated[Array, HeuristicSpec(0.6)]  # for arriving without the supply
    missing_fertilizer_penalty: Annotated[Array, HeuristicSpec(0.6)]
    detour_penalty: Annotated[Array, HeuristicSpec(0.6)]  # for going by way of the shed

    # --- Supplies and deliveries ---
    # The fraction of a sector's manure that is assumed to be available as fertilizer.
    manure_collection_fraction: Annotated[Array, HeuristicSpec(0.2)]
    spare_feed: Annotated[Array, HeuristicSpec(0.5)]  # items carried beyond the requirement
    spare_fertilizer: Annotated[Array, HeuristicSpec(0.7)]
    morning_feed_margin: Annotated[Array, HeuristicSpec(1.5)]  # extra items in the shed at day start
    max_fertilizer_price: Annotated[Array, HeuristicSpec(12)]  # dollars
    # The fraction of a price that is gained by selling today.
    early_delivery_gain: Annotated[Array, HeuristicSpec(0.015, _PRODUCTS)]
    low_cash_early_delivery_gain: Annotated[Array, HeuristicSpec(0.06)]
    last_day_early_delivery_gain: Annotated[Array, HeuristicSpec(0.03)]
    delivery_turn_cost: Annotated[Array, HeuristicSpec(2.5)]  # dollars per turn
    low_cash_delivery_turn_cost: Annotated[Array, HeuristicSpec(2)]
    delivery_fixed_cost: Annotated[Array, HeuristicSpec(15)]  # dollars per delivery
    return_walk_fraction: Annotated[Array, HeuristicSpec(0.25)]  # of the walk to the shed
    overflow_cost: Annotated[Array, HeuristicSpec(8)]  # dollars per overflowing item, reached at day end
    overflow_margin: Annotated[Array, HeuristicSpec(4)]  # items

    # --- Selling. The opponent's sales are in days of its mean supply. ---
    opponent_day_start_sales: Annotated[Array, HeuristicSpec(0.15)]
    opponent_daytime_sales: Annotated[Array, HeuristicSpec(0.15)]
    opponent_overnight_sales: Annotated[Array, HeuristicSpec(0.15)]
    # The fraction of each farm's ripe goods that it sells on the same day.
    opponent_same_day_sale_fraction: Annotated[Array, HeuristicSpec(0.15)]
    own_same_day_sale_fraction: Annotated[Array, HeuristicSpec(0.1)]
    own_future_sales_weight: Annotated[Array, HeuristicSpec(0.25)]
    selling_opponent_loss_weight: Annotated[Array, HeuristicSpec(0.25)]
    holding_cost: Annotated[Array, HeuristicSpec(0.6)]  # dollars per item and night
    overnight_discount_rate: Annotated[Array, HeuristicSpec(0.005)]  # a fraction of the price, per night
    low_cash_discount_rate: Annotated[Array, HeuristicSpec(0.08)]
    daytime_discount_rate: Annotated[Array, HeuristicSpec(0.01)]  # the same, from day start to day end
    shed_capacity_margin: Annotated[Array, HeuristicSpec(3)]  # items of capacity left free at night
    sale_priority: Annotated[Array, HeuristicSpec(0.15, _PRODUCTS)]  # sales are sorted by this times revenue
    sales_before_hires: Annotated[Array, HeuristicSpec(0.7)]  # order slots

    # --- Buying. A gain is in dollars per tile and day. ---
    cash_reserve: Annotated[Array, HeuristicSpec(10)]  # dollars
    feed_reserve: Annotated[Array, HeuristicSpec(0.25)]  # wheat per animal that cash must cover by day end
    # Land is bought only with this many dollars left over, free tiles at most, and days left at least.
    land_reserve: Annotated[Array, HeuristicSpec(100)]
    land_max_free_tiles: Annotated[Array, HeuristicSpec(3)]
    land_min_days_left: Annotated[Array, HeuristicSpec(1.5)]
    interest_rate: Annotated[Array, HeuristicSpec(0.05)]  # on a purchase, per day until `low_cash_end_day`
    revenue_factor: Annotated[Array, HeuristicSpec(0.08, _KINDS)]  # multiplies the forecast revenue
    daily_work_cost: Annotated[Array, HeuristicSpec(5, _KINDS)]
    # The gain per tile below the plan's target is
    # (plan_weight + early_plan_weight * days until `low_cash_end_day`) * plan_weight_by_kind.
    plan_weight: Annotated[Array, HeuristicSpec(0.4)]
    early_plan_weight: Annotated[Array, HeuristicSpec(1.2)]
    plan_weight_by_kind: Annotated[Array, HeuristicSpec(0.25, _KINDS)]
    # The fraction of demand that tiles not yet sown will meet, per 20 days until `sowing_end_day`.
    future_supply_fraction: Annotated[Array, HeuristicSpec(0.15, _PRODUCTS)]
    sowing_end_day: Annotated[Array, HeuristicSpec(2)]
    opponent_yield_fraction: Annotated[Array, HeuristicSpec(0.08)]  # of a full yield
    buying_opponent_loss_weight: Annotated[Array, HeuristicSpec(0.2)]
    # The deviation of the low and high demand scenarios from the mean, as a fraction of demand.
    demand_deviation: Annotated[Array, HeuristicSpec(0.06)]
    unopened_demand_deviation: Annotated[Array, HeuristicSpec(0.2)]  # the same, for shops not yet open
    manure_value_factor: Annotated[Array, HeuristicSpec(0.12)]  # multiplies the price of fertilizer


HEURISTIC_SPECS: dict[str, HeuristicSpec] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Heuristics, include_extras=True).items()
}


class ScriptParameters(NamedTuple):
    """The contents of a parameter file."""

    plan: BuildPlan
    heuristics: Heuristics
