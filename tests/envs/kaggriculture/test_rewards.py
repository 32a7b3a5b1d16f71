"""The "work" reward on a worked example, and validation of the reward name."""

import jax
import jax.numpy as jnp
import pytest

from verdax.envs import make
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Item, Op, Trade, command
from verdax.envs.kaggriculture.state import Commands


def test_work_reward_counts_jobs_and_losses_but_not_trades_or_growth():
    env = make("kaggriculture", reward="work", max_units=2, configuration={"weedSpawnChance": 0})
    state, step = env.reset(jax.random.key(0)), jax.jit(type(env).step)

    def step_reward(unit_command=Op.PASS, order=0):
        """Advance `state`, and return the reward of player 0 in dollars."""
        nonlocal state
        action = Commands(jnp.array([[unit_command], [0]]), jnp.array([[order], [0]]))
        state, outcome = step(env, state, action)
        assert outcome.reward[1] == 0
        return 1000 * outcome.reward[0].item()

    for trade, item in [
        (Trade.BUY_SEED, Item.MELON),
        (Trade.BUY_ANIMAL, Item.COW),
        (Trade.BUY_PRODUCT, Item.WHEAT),
        (Trade.SELL, Item.WHEAT),
    ]:
        money = state.money[0]
        assert step_reward(order=command(trade, item, 2)) == 0
        assert state.money[0] != money

    # One melon is assured and five are forecast, each at the quote of about $255; the seed cost $80.
    melon_value = (0.85 + 5 * 0.35) * 255
    assert step_reward(command(Op.PLANT, Item.MELON)) == pytest.approx(melon_value - 80, rel=0.04)
    assert 0 < step_reward(Op.WATER) < 5
    assert [step_reward() for _ in range(18)] == [0] * 18  # until the next day
    assert state.day == 1
    unwatered_reward = sum(step_reward() for _ in range(48))
    assert -3 * melon_value < unwatered_reward < -melon_value


def test_unknown_reward_lists_the_choices():
    with pytest.raises(VerdaxError, match="money, assets, work"):
        make("kaggriculture", reward="shaped")
