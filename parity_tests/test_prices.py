"""The price tables equal the official prices at every stock that they cover."""

import numpy as np
import pytest

from verdax.arena.parity.fuzzing import FUZZING_CONFIGURATIONS
from verdax.arena.parity.reference import import_official_rules
from verdax.envs.kaggriculture import make_rules
from verdax.envs.kaggriculture.catalog import PRODUCTS
from verdax.envs.kaggriculture.configuration import MONEY_LIMIT

SHAPES = ("linear", "sq", "sqrt", "log", "log10", "hinge")
# At a distance of T these prices end in .5, so the last bit of the float decides the rounding.
ROUNDING_TIES = {
    product.name: {
        "base": 25,
        "T": 99 + product,
        "below_target": 0.1,
        "above_target": 0.5,
        "below_func": SHAPES[product % 6],
        "above_func": SHAPES[(product + 3) % 6],
    }
    for product in PRODUCTS
}


@pytest.mark.parametrize(
    "configuration",
    [
        {},
        FUZZING_CONFIGURATIONS["odd curves"],
        FUZZING_CONFIGURATIONS["near the floor"],
        {"marketParams": ROUNDING_TIES},
    ],
    ids=["default", "odd curves", "near the floor", "ties"],
)
def test_every_tabulated_price_matches(configuration):
    table, official = make_rules(configuration).market, import_official_rules()
    parameters = official._resolve_market_params(configuration.get("marketParams"))
    for product, prices in zip(PRODUCTS, np.asarray(table.prices), strict=True):
        min_stock = parameters[product.name]["I0"] - int(table.origin)
        expected = [
            official.market_price(product.name, min_stock + column, parameters)
            for column in range(len(prices))
        ]
        assert prices.tolist() == [min(price, MONEY_LIMIT) for price in expected]
