"""The batch layout of a farm state, whose axes trail or, after a `vmap`, lead."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.envs.common.errors import VerdaxError
from verdax.envs.contract import vmap_leading_axes
from verdax.envs.kaggriculture import Action, check, done, make_rules, reset, step
from verdax.envs.kaggriculture.observation import observe


@pytest.mark.parametrize("shape", [(12, 2), (2, 2), (9, 9), (12, 2, 12, 2)], ids=str)
def test_done_and_check_find_a_fault_under_any_number_of_vmaps(shape):
    rules, last_index = make_rules(max_units=1), tuple(size - 1 for size in shape)
    for mapped_count in range(len(shape) + 1):
        shapes = jax.eval_shape(
            vmap_leading_axes(lambda seeds: reset(rules, seeds), mapped_count), jnp.zeros(shape, int)
        )
        state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        state.fault[(*last_index[:mapped_count], 0, *last_index[mapped_count:])] = 1
        assert np.argwhere(done(rules, state)).tolist() == [list(last_index)]
        with pytest.raises(VerdaxError, match=f"Game {np.prod(shape) - 1}, step 0, player 0"):
            check(state)


@pytest.mark.parametrize("game_count", [2, 3])  # with 2, `money` has the same shape in both layouts
def test_step_and_observe_reject_a_batch_first_state(game_count):
    rules = make_rules(max_units=1)
    state = jax.eval_shape(jax.vmap(lambda seed: reset(rules, seed)), jnp.zeros(game_count, int))
    action = Action(np.zeros((1, 2, game_count), np.int32), np.zeros((10, 2, game_count), np.int32))
    message = rf"batch axes last, but tiles has shape \({game_count}, 100, 2\)"
    with pytest.raises(VerdaxError, match=message):
        jax.eval_shape(step, rules, state, action)
    with pytest.raises(VerdaxError, match=message):
        jax.eval_shape(observe, rules, state)


def test_inconsistent_batch_shapes_are_rejected():
    state = reset(make_rules(max_units=1), [0, 1])
    first_rows = jax.tree.map(lambda leaf: leaf[0], state)  # the first game would be `leaf[..., 0]`
    with pytest.raises(VerdaxError, match=r"batch axes of state: step has shape \(\), money \(2,\)"):
        check(first_rows)
