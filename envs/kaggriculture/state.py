"""The pytrees that the engine takes and returns. Batch axes come last, so that every rule vectorises."""

from flax import struct
from jax import Array
from jaxtyping import Bool, Int, UInt

from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT, PRODUCTS
from verdax.envs.kaggriculture.rendering import is_drawable, render_farm_state

# The largest count of one item after a PICKUP. The rest of BAG_COUNT's range is for a day's harvests.
BAG_LIMIT = 1_000_000

UNPINNED = -1  # in `Action.weeds`: the official random draw decides


class State(struct.PyTreeNode):
    """A batch of games. All fields are 32-bit integers, and `bitfields.py` defines the packed ones."""

    seed: UInt[Array, "3 *batch"]  # a two's complement integer, low word first
    step: Int[Array, "*batch"]
    day: Int[Array, "*batch"]
    hour: Int[Array, "*batch"]
    tiles: Int[Array, "tile player *batch"]  # packed tiles, in row-major order
    quadrants: Int[Array, "player *batch"]  # the number of unlocked quadrants
    money: Int[Array, "player *batch"]  # dollars
    shed: Int[Array, "item player *batch"]  # counts
    seeds: Int[Array, "crop player *batch"]  # counts
    units: Int[Array, "player *batch"]  # the number of units; unit 0 is the farmer
    positions: Int[Array, "unit player *batch"]  # tile indices; rows past `units` hold the start position
    bags: Int[Array, "unit item player *batch"]  # packed BAG_COUNT and ENTRY_HOUR
    surplus: Int[Array, "product *batch"]  # market stock minus opening stock
    shops: Int[Array, "shop *batch"]  # in opening order; one that is not yet open is planned or NO_SHOP
    fault: Int[Array, "player *batch"]  # Fault flags; any of them freezes the game at its current step

    @property
    def player_axis(self) -> int:
        """The index of the player axis in `money` and `fault`: the number of leading `vmap` axes."""
        batch_shape = self.step.shape
        # The shape of `money` alone is ambiguous if a batch axis has length 2. With that of `surplus`,
        # whose own axis has another length, at most one layout matches.
        for axis in range(len(batch_shape) + 1):
            leading, trailing = batch_shape[:axis], batch_shape[axis:]
            money_shape = (*leading, PLAYER_COUNT, *trailing)
            surplus_shape = (*leading, len(PRODUCTS), *trailing)
            if self.money.shape == money_shape and self.surplus.shape == surplus_shape:
                return axis
        raise VerdaxError(
            f"Cannot determine the batch axes of state: step has shape {batch_shape}, money "
            f"{self.money.shape} and surplus {self.surplus.shape}; index or stack all fields on the last axis"
        )

    def require_batch_last(self) -> None:
        """Raise `VerdaxError` if a batch axis precedes the fields' own axes, as in the result of a `vmap`."""
        if self.player_axis != 0:
            raise VerdaxError(
                f"state must have its batch axes last, but tiles has shape {self.tiles.shape}; "
                "call this function under jax.vmap, or create state with out_axes=-1"
            )

    def _repr_png_(self) -> bytes | None:
        return render_farm_state(self)._repr_png_() if is_drawable(self) else None


class Action(struct.PyTreeNode):
    """Both players' packed commands for one step. Zero is PASS for a unit and an empty slot for an order."""

    units: Int[Array, "unit player *batch"]
    orders: Int[Array, "slot player *batch"]
    # Read only if this step ends a day: 1 where an empty tile grows a weed, 0 where not, or UNPINNED.
    weeds: Int[Array, "tile player *batch"] | None = None

    @classmethod
    def from_rows(cls, rows: Int[Array, "row player *batch"], max_units: int) -> "Action":
        """Split `rows` into `max_units` unit commands and the orders that follow them."""
        return cls(rows[:max_units], rows[max_units:])


class Commands(struct.PyTreeNode):
    """One player's packed commands for one step, as an agent returns them. Missing rows count as zeros."""

    units: Int[Array, " unit"]
    orders: Int[Array, " slot"]


class Report(struct.PyTreeNode):
    """The effects of one step."""

    wasted: Bool[Array, "unit player *batch"]  # the command was not PASS, but changed nothing
    carried: Int[Array, "unit player *batch"]  # items that entered the bag, or left it if negative
    filled: Int[Array, "slot player *batch"]  # items, hands or quadrants that the order traded
    value: Int[Array, "slot player *batch"]  # dollars paid or received for them
    first_price: Int[Array, "slot player *batch"]  # dollars; 0 if nothing was filled
    last_price: Int[Array, "slot player *batch"]  # likewise
    dumped: Int[Array, "player *batch"]  # items sold at DUMP_PRICE or less
    destroyed: Int[Array, "item player *batch"]  # items that exceeded the shed's capacity
    rotted: Int[Array, "player *batch"]  # yield that overripe plants lost
    withered: Int[Array, "player *batch"]  # plants that died unwatered
    escaped: Int[Array, "player *batch"]  # animals that left unfed
    sprouted: Bool[Array, "tile player *batch"]  # a weed grew on the empty tile
