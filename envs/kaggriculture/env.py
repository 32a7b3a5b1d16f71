"""Kaggriculture as an `Environment`, the contract that learners and adapters use."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Key

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.keys import to_typed_key
from verdax.envs.common.schedule import anywhere
from verdax.envs.common.validation import check_options
from verdax.envs.contract import Environment, Outcome, vmap_leading_axes
from verdax.envs.kaggriculture import engine, specs
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.engine import faults
from verdax.envs.kaggriculture.engine.rules import Rules, make_rules
from verdax.envs.kaggriculture.macro import resize_rows
from verdax.envs.kaggriculture.observation import Observation, observe
from verdax.envs.kaggriculture.reward import value_assets, value_work
from verdax.envs.kaggriculture.state import Action, Commands, State

ZERO_SUM_REWARDS = ("margin", "win")
REWARDS = ("money", "assets", "work", *ZERO_SUM_REWARDS)
REWARD_UNIT = 1000  # dollars


class Kaggriculture(Environment):
    """The two-player farming game. The score is money.

    The reward, in REWARD_UNIT, is the step's gain in `"money"`, in money plus other `"assets"`, from the
    units' `"work"`, or in the `"margin"` over the opponent. With `"win"` it is 1, 0 or -1 on the last step.
    """

    batch_axis = -1

    rules: Rules
    reward: str = struct.field(pytree_node=False, default="money")

    @property
    def players(self) -> int:
        return PLAYER_COUNT

    def get_observation_spec(self) -> Observation:
        """Return an `Observation` of specs. Call it outside `jit`, because bounds depend on `rules`."""
        return specs.create_observation_spec(self.rules)

    def get_action_spec(self) -> Commands:
        """Return a `Commands` of specs."""
        return specs.create_action_spec(self.rules)

    def reset(self, key: Key[Array, "*batch"]) -> State:
        """Start one game for each element of `key`."""
        key = to_typed_key(key)
        bits = vmap_leading_axes(lambda game_key: jax.random.bits(game_key, dtype=jnp.uint32), key.ndim)(key)
        return engine.reset(self.rules, bits >> 1)  # 31 bits, like the seeds that Kaggle draws

    def observe(self, state: State) -> Observation:
        """Return both players' observations of `state`, with leading axes `[*batch, player]`."""
        return observe(self.rules, state)

    def step(self, state: State, action: Commands) -> tuple[State, Outcome]:
        """Advance `state` by `action`, whose fields have shape `[*batch, player, row]`."""
        action = self.complete_action(action)
        units = jnp.moveaxis(action.units, (-1, -2), (0, 1))
        orders = jnp.moveaxis(action.orders, (-1, -2), (0, 1))
        return self.step_batch_last(state, Action(units, orders))

    def step_batch_last(self, state: State, action: Action) -> tuple[State, Outcome]:
        """Like `step`, but with `action` in the engine's layout, `[row, player, *batch]`."""
        after, report = engine.step_with_report(self.rules, state, action)
        terminated = after.step >= self.rules.last_step
        gain = (after.money - state.money).astype(jnp.float32)
        if self.reward == "assets":
            gain += value_assets(self.rules, after) - value_assets(self.rules, state)
        elif self.reward == "work":
            gain = value_work(self.rules, state, after, action.orders, report.filled)
        elif self.reward == "margin":
            gain -= gain[::-1]
        elif self.reward == "win":
            gain = REWARD_UNIT * get_win_reward(self.rules, state, after, after.money - after.money[::-1])
        return after, Outcome(
            reward=jnp.moveaxis(gain, 0, -1) / REWARD_UNIT,
            score=jnp.moveaxis(after.money, 0, -1).astype(jnp.float32),
            terminated=terminated,
            truncated=jnp.zeros_like(terminated),
        )

    def complete_action(self, action: Commands) -> Commands:
        """Zero-pad `action` to the rules' sizes. Orders past the last slot are dropped, as officially."""
        unit_count = action.units.shape[-1]
        if unit_count > self.rules.max_units:
            raise VerdaxError(
                f"action.units has {unit_count} commands, more than max_units ({self.rules.max_units})"
            )
        return Commands(
            resize_rows(action.units, self.rules.max_units), resize_rows(action.orders, self.rules.max_orders)
        )

    def concatenate_commands(self, action: Commands) -> Int[Array, "*batch row"]:
        """Return the padded `action` as one array: the unit commands, then the orders."""
        action = self.complete_action(action)
        return jnp.concatenate([action.units, action.orders], axis=-1)

    def restart(
        self, ended: Bool[Array, "*batch"], key: Key[Array, "*batch"], state: State, observation: Observation
    ) -> tuple[State, Observation]:
        """Reset the games that have `ended`, except those with a fault, which stay for `check` to find."""
        return restart_full_batch(self, ended & ~state.fault.any(axis=0), key, state, observation)

    def check(self, state: State) -> None:
        """Raise `VerdaxError` if a game in `state` has a fault."""
        faults.check(state)


def get_win_reward(
    rules: Rules, before: State, after: State, margin: Int[Array, "..."]
) -> Float[Array, "..."]:
    """Return the sign of `margin` if the step from `before` to `after` ends the game, and otherwise 0."""
    sign = jnp.sign(margin).astype(jnp.float32)
    is_final_step = (before.step < after.step) & (after.step >= rules.last_step)
    return sign * is_final_step


def restart_full_batch(
    env: Environment, ended: Bool[Array, "*batch"], key: Key[Array, "*batch"], state: Any, observation: Any
) -> tuple[Any, Any]:
    """Implement `env.restart` for a batch-last `state`.

    A reset is cheap, so if any episode has `ended`, this resets the whole batch and selects those episodes.
    """

    def reset_ended() -> tuple[Any, Any]:
        initial_state = env.reset_after(state, key)
        next_state = jax.tree.map(lambda new, old: jnp.where(ended, new, old), initial_state, state)
        return next_state, env.observe(next_state)

    return lax.cond(anywhere(ended), reset_ended, lambda: (state, observation))


def make_environment(
    configuration: Mapping[str, Any] | None = None,
    *,
    reward: str = "money",
    max_units: int | None = None,
    **unknown: Any,
) -> Kaggriculture:
    """Create the environment for the official `configuration`, with `reward` from REWARDS.

    `max_units` is as in `make_rules`. Any `unknown` option raises `VerdaxError`.
    """
    check_options(unknown, make_environment)
    if isinstance(max_units, bool) or not isinstance(max_units, Integral | None):
        raise VerdaxError(f"max_units must be an integer, not {max_units!r}")
    if reward not in REWARDS:
        raise VerdaxError(f"Unknown reward {reward!r}; choose from {', '.join(REWARDS)}")
    rules = make_rules(configuration, max_units=None if max_units is None else int(max_units))
    return Kaggriculture(rules, reward)
