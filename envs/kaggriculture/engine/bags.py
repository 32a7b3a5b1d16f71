"""Adding items to a unit's bag, and emptying the bag into the shed."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from verdax.envs.kaggriculture.array_ops import sum_rows
from verdax.envs.kaggriculture.bitfields import BAG_COUNT, ENTRY_HOUR
from verdax.envs.kaggriculture.engine.rules import Rules

ItemCounts = Int[Array, "item player batch"]
Bag = Int[Array, "item player batch"]  # packed bag entries


def add_items(
    entry: Int[Array, "*shape"], change: Int[Array, "*shape"], hour: Int[Array, " batch"]
) -> Int[Array, "*shape"]:
    """Add the signed `change` to the count in the bag `entry`. A new entry records `hour` as ENTRY_HOUR."""
    changed = jnp.where(entry == 0, ENTRY_HOUR.pack(hour), entry) + change
    return jnp.where(BAG_COUNT.get(changed) == 0, 0, changed)


def discard_overflow(
    rules: Rules, bag: Bag, shed: ItemCounts, destroyed: ItemCounts
) -> tuple[ItemCounts, ItemCounts]:
    """Move the items over capacity from `shed`, which already includes `bag`, to `destroyed`.

    The items that entered `bag` last are discarded first. Return the new `shed` and `destroyed`.
    """
    excess = sum_rows(shed) - rules.shed_capacity

    def discard_excess(carry: tuple[ItemCounts, ItemCounts]) -> tuple[ItemCounts, ItemCounts]:
        shed, destroyed = carry
        entered_later = ENTRY_HOUR.get(bag)[:, None] > ENTRY_HOUR.get(bag)  # [other item, item, ...]
        later_count = sum_rows(jnp.where(entered_later, BAG_COUNT.get(bag)[:, None], 0))
        discarded = jnp.clip(excess - later_count, 0, BAG_COUNT.get(bag))
        return shed - discarded, destroyed + discarded

    return rules.schedule.run_if_needed((excess > 0).any(), discard_excess, (shed, destroyed))
