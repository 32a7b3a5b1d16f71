"""Loans that let a recorded player make its recorded purchases at any price."""

from jax import Array
from jaxtyping import Bool, Int

from verdax.envs.kaggriculture.state import State

_LOAN = 10_000_000  # dollars, for one step


def lend_money(state: State, is_borrower: Bool[Array, "player batch"]) -> State:
    """Add a loan for one step to the money of each player for which `is_borrower` is true."""
    return state.replace(money=state.money + _LOAN * is_borrower)


def collect_debt(
    state: State, is_borrower: Bool[Array, "player batch"], debt: Int[Array, "player batch"]
) -> tuple[State, Int[Array, "player batch"]]:
    """Repay the loans of `lend_money` and the earlier `debt`, as far as money stays non-negative.

    Return the new state and the remaining debt.
    """
    balance = state.money - _LOAN * is_borrower - debt
    return state.replace(money=balance.clip(0)), (-balance).clip(0)
