"""The bit layouts of packed commands, bag entries and tiles. Exported agents include this module."""

from typing import Any, NamedTuple


class BitField(NamedTuple):
    """`bits` consecutive bits of an int32, from bit `shift`. Methods take Python, NumPy or JAX integers."""

    shift: int
    bits: int

    @property
    def max_value(self) -> int:
        """The largest value that the field can hold."""
        return (1 << self.bits) - 1

    def get(self, packed: Any) -> Any:
        """Return this field of `packed`."""
        return (packed >> self.shift) & self.max_value

    def pack(self, value: Any) -> Any:
        """Return an integer with `value` in this field and zeros elsewhere."""
        return value * (1 << self.shift)

    def set(self, packed: Any, value: Any) -> Any:
        """Return `packed` with this field replaced by `value`."""
        return (packed & ~self.pack(self.max_value)) | self.pack(value)


# A command, for a unit or for the market.
OP = BitField(0, 5)  # an Op or a Trade
ITEM = BitField(5, 4)
AMOUNT = BitField(9, 22)  # for PLANT: the number of requests, including those of hands past `max_units`
# These two values encode requests on which the official engine raises.
UNREADABLE_OP = OP.max_value
UNREADABLE_AMOUNT = AMOUNT.max_value

# A bag entry. A bag has one for each item, which is 0 while the bag holds none of that item.
BAG_COUNT = BitField(0, 20)
ENTRY_HOUR = BitField(20, 11)  # when the item entered the bag; a bag empties in this order

# A tile. Plants and animals use bits 9 to 14 for different fields.
KIND = BitField(0, 4)  # a tile without a plant or an animal equals its Kind
YIELD = BitField(4, 3)
TENDED = BitField(7, 1)  # watered or fed today
NEGLECTED = BitField(8, 1)  # not watered or fed yesterday
AGE = BitField(16, 15)  # days
FERTILE_UNTIL = BitField(9, 6)  # plants: the last age at which fertiliser works, or 0 if never applied
CARED = BitField(9, 1)  # animals: cared for today
MANURE = BitField(10, 1)  # animals: there is fertiliser to collect
CARE_BONUS = BitField(11, 4)  # animals: extra items in the next yield


def command(op: Any, item: Any = 0, amount: Any = 1) -> Any:
    """Pack `op`, `item` and `amount` (0 to 4,000,000), which are integers or arrays, into a command."""
    return OP.pack(op) | ITEM.pack(item) | AMOUNT.pack(amount)
