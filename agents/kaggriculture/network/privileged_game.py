"""The farm environment for PPO, whose observations carry the hidden state for the critic."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int, Num

from verdax.agents.kaggriculture.network.inputs import PrivilegedObservation
from verdax.envs.contract import Outcome
from verdax.envs.kaggriculture.array_ops import sum_rows
from verdax.envs.kaggriculture.bitfields import BAG_COUNT
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.env import REWARD_UNIT, Kaggriculture
from verdax.envs.kaggriculture.observation import Observation
from verdax.envs.kaggriculture.state import Action, State
from verdax.envs.kaggriculture.valuation import value_holdings


class PrivilegedGame(Kaggriculture):
    """A flat batch of games, each of which terminates one idle step late.

    That step makes an episode a whole number of days. All games then reach night together however often
    each has been reset, so the batch runs the night's kernels once a day.
    """

    def observe(self, state: State) -> PrivilegedObservation:
        seats = jnp.broadcast_to(jnp.arange(PLAYER_COUNT), (len(state.step), PLAYER_COUNT))
        return self.add_hidden_state(super().observe(state), state, seats, jnp.zeros_like(seats))

    def step_batch_last(self, state: State, action: Action) -> tuple[State, Outcome]:
        next_state, outcome = super().step_batch_last(state, action)
        return next_state, outcome.replace(terminated=state.step >= self.rules.last_step)

    def add_hidden_state(
        self,
        observation: Observation,
        state: State,
        seats: Int[Array, "batch view"],
        opponent_index: Int[Array, "batch view"],
    ) -> PrivilegedObservation:
        """Extend `observation`, the views of `state` from `seats`, with the critic's inputs."""
        holdings = value_holdings(self.rules, state) / REWARD_UNIT
        stocks = jnp.concatenate([state.shed, sum_rows(BAG_COUNT.get(state.bags)), state.seeds])

        def put_own_farm_first(rows: Num[Array, "row player batch"]) -> Num[Array, "batch view farm row"]:
            by_farm = rows.T[:, None]
            return jnp.where(seats[..., None, None] == 0, by_farm, by_farm[:, :, ::-1])

        holdings, stocks = jax.tree.map(put_own_farm_first, (holdings, stocks))
        return PrivilegedObservation(
            **vars(observation), holdings=holdings, stocks=stocks, opponent_index=opponent_index
        )
