"""The names that version 1 files store, and their current equivalents."""

from collections import defaultdict
from collections.abc import Collection, Iterable

# Stored name to current name, grouped by the object that has the field or parameter.
# Adam's moments are one flat vector in the sorted order of the parameters' names. The renamed parameters
# keep that order; a rename that changed it would have to permute the vector too.
RENAMED_FIELDS: dict[str, dict[str, str]] = {
    "training state": {
        "desks": "actor_state",
        "latest": "online_weights",
        "optimizer": "optimizer_state",
        "past": "snapshot_weights",
        "regret": "regret_sum",
        "rivals": "opponents",
        "tallies": "accuracy_counts",
        "title": "incumbent",
    },
    "actor state": {"ages": "episode_steps", "notes": "teacher_memories"},
    "incumbent": {"held": "is_set"},
    "farm episode": {"ghost": "ghost_index", "lesson": "demonstration_index"},
    "farm network": {
        "addresses": "output_position_embedding",
        "impression": "input_projection",
        "orders": "order_type_embedding",
        "places": "position_embedding",
        "rotas": "schedule_embedding",
        "slots": "slot_embedding",
        "spread_kernel": "shared_expansion_kernel",
        "steps": "step_embedding",
        "thought_bias": "slot_hidden_bias",
        "thought_kernel": "slot_hidden_kernel",
        "till_bias": "state_bias",
        "till_kernel": "state_kernel",
        "units": "unit_embedding",
    },
    "k-NN memory": {"expected": "forecast", "match": "search_state"},
    "k-NN search state": {
        "allowed": "tape_mask",
        "prices": "recent_prices",
        "scene_distances": "layout_distances",
    },
    "hummingbird state": {"alignment": "alignment_sum", "target": "target_index", "touching": "is_touching"},
    "hummingbird result": {"nectar": "nectar_fraction"},
    "curriculum episode": {
        "counts": "is_valid",
        "last": "last_episode",
        "near_flower": "starts_near_flower",
        "note": "metadata",
        "state": "task_state",
    },
    "island": {"waiting": "sample_count"},
    "hill climber": {
        "contest": "round_index",
        "episodes": "episode_counts",
        "rewards": "reward_sums",
        "rivals": "candidates",
    },
    "level replay entry": {"plays": "play_count", "successes": "success_count"},
    "script search": {"ghosts": "ghost_checksum"},
    "script parameters": {"habits": "heuristics"},
    "script heuristics": {
        "rich_day": "low_cash_end_day",
        "rich_money": "low_cash_threshold",
        "labour": "turn_cost",
        "hope": "min_item_value_per_day",
        "backlog": "backlog_fraction",
        "upkeep_labour": "upkeep_work_cost",
        "meal_credit": "feeding_credit",
        "fertilizer_cost": "fertilizer_cost_factor",
        "wheat_cut": "wheat_harvest_yield",
        "poor_wheat_cut": "low_cash_wheat_harvest_yield",
        "harvest_haste": "early_harvest_gain",
        "poor_harvest_haste": "low_cash_early_harvest_gain",
        "nearness": "crop_placement_priority",
        "settling_value": "animal_placement_value",
        "walk": "walk_turns",
        "setting_out": "overhead_turns",
        "poor_setting_out": "low_cash_overhead_turns",
        "last_setting_out": "last_day_overhead_turns",
        "triage": "max_utilization",
        "triage_lead": "utilization_overhead_turns",
        "inward": "shed_distance_penalty",
        "last_inward": "last_day_shed_distance_penalty",
        "greed": "value_weight",
        "stake_cap": "value_cap",
        "late_greed": "late_value_weight",
        "prize_greed": "high_value_weight",
        "tidiness": "adjacent_task_penalty",
        "courtesy": "occupied_tile_penalty",
        "staying": "current_tile_bonus",
        "feeding_first": "feeding_bonus",
        "collecting_first": "collecting_bonus",
        "settling_first": "animal_placement_bonus",
        "wedge_core": "sector_tolerance",
        "straying": "sector_distance_penalty",
        "straying_cap": "sector_penalty_cap",
        "without_feed": "missing_feed_penalty",
        "without_fertilizer": "missing_fertilizer_penalty",
        "fetching": "detour_penalty",
        "manure_trust": "manure_collection_fraction",
        "morning_feed": "morning_feed_margin",
        "fertilizer_bid": "max_fertilizer_price",
        "delivery_haste": "early_delivery_gain",
        "poor_delivery_haste": "low_cash_early_delivery_gain",
        "last_delivery_haste": "last_day_early_delivery_gain",
        "delivery_labour": "delivery_turn_cost",
        "poor_delivery_labour": "low_cash_delivery_turn_cost",
        "delivery_fuss": "delivery_fixed_cost",
        "walk_back": "return_walk_fraction",
        "rival_at_dawn": "opponent_day_start_sales",
        "rival_by_day": "opponent_daytime_sales",
        "rival_overnight": "opponent_overnight_sales",
        "rival_ripe": "opponent_same_day_sale_fraction",
        "own_by_day": "own_same_day_sale_fraction",
        "foresight": "own_future_sales_weight",
        "selling_spite": "selling_opponent_loss_weight",
        "rent": "holding_cost",
        "impatience": "overnight_discount_rate",
        "poor_impatience": "low_cash_discount_rate",
        "day_impatience": "daytime_discount_rate",
        "room_margin": "shed_capacity_margin",
        "land_slack": "land_max_free_tiles",
        "land_payback": "land_min_days_left",
        "interest": "interest_rate",
        "optimism": "revenue_factor",
        "tending": "daily_work_cost",
        "pull": "plan_weight",
        "early_pull": "early_plan_weight",
        "pull_by_kind": "plan_weight_by_kind",
        "crowding": "future_supply_fraction",
        "sowing_ends": "sowing_end_day",
        "rival_skill": "opponent_yield_fraction",
        "spite": "buying_opponent_loss_weight",
        "spread": "demand_deviation",
        "town_spread": "unopened_demand_deviation",
        "manure_value": "manure_value_factor",
    },
}


class NameTranslator:
    """Translates the stored names of arrays to those of one pytree, whose leaves have `current_names`.

    A name is a path of fields joined with dots. A field is renamed only where the pytree lacks the stored
    field and has the new one. So a user's own state or policy keeps its names, and any Verdax state that
    is nested in it is still translated.
    """

    def __init__(self, current_names: Iterable[str]) -> None:
        self._fields_by_parent: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for name in current_names:
            path, _ = _split_name(name)
            for depth, field in enumerate(path):
                self._fields_by_parent[tuple(path[:depth])].add(field)

    def translate_name(self, stored_name: str) -> str:
        """Return the current name for `stored_name`. A field that has no equivalent is left unchanged."""
        stored_path, suffix = _split_name(stored_name)
        path: list[str] = []
        for field in stored_path:
            path.append(_translate_field(field, self._fields_by_parent.get(tuple(path), ())))
        return ".".join(path) + suffix


def _split_name(name: str) -> tuple[list[str], str]:
    """Return the fields of `name`, and the suffix, such as `#1`, that numbers a repeated name."""
    path, separator, number = name.rpartition("#")
    if separator and number.isdecimal():
        return path.split("."), separator + number
    return name.split("."), ""


def _translate_field(stored_field: str, current_fields: Collection[str]) -> str:
    if stored_field in current_fields:
        return stored_field
    candidates = (renames.get(stored_field) for renames in RENAMED_FIELDS.values())
    return next((field for field in candidates if field and field in current_fields), stored_field)
