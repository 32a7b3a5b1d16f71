"""Engines and heuristic agents use no matrix product at default precision.

On a GPU, a float32 matrix product defaults to TF32, whose 11 bits corrupt counts and geometry. The
planner is not tested, because it computes its products with NumPy on the host.
"""

import re

import jax
import jax.numpy as jnp
import pytest

from verdax.agents.agent import bind_agent
from verdax.agents.kaggriculture.knn.registry import create_tape_agent
from verdax.agents.kaggriculture.knn.tape_index import build_tape_index
from verdax.agents.kaggriculture.roster import load_agent
from verdax.envs import make
from verdax.envs.common.schedule import StaticSchedule
from verdax.envs.hummingbird.bird import ACTION_SIZE
from verdax.envs.kaggriculture import Action, Recording, make_rules, masks, reset, step_with_report
from verdax.envs.kaggriculture.observation import observe, observe_player
from verdax.envs.kaggriculture.replays.tapes import Tape
from verdax.envs.kaggriculture.reward import value_assets
from verdax.envs.kaggriculture.tokens import tokenize

CONFIGURATION = {"episodeSteps": 25}
RULES = make_rules(CONFIGURATION, max_units=16, schedule=StaticSchedule())


def find_inexact_products(function, *arguments):
    """Return the floating-point products below the highest precision in the program lowered for CUDA."""
    program = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|dot|convolution)\b.*", program)
    return [line for line in products if re.search(r"[x<]b?f(16|32)>", line) and line.count("HIGHEST") != 2]


def run_first_turn(agent, state):
    agent, observation = bind_agent(agent, RULES), observe_player(RULES, state, jnp.int32(0))
    return agent.act(agent.begin(observation), observation, jax.random.key(0))


def test_only_float_products_at_default_precision_are_reported():
    matrix = jnp.ones((2, 2))
    assert len(find_inexact_products(jnp.dot, matrix, matrix)) == 1
    assert find_inexact_products(lambda matrix: jnp.dot(matrix, matrix, precision="highest"), matrix) == []
    assert find_inexact_products(jnp.dot, jnp.int32(matrix), jnp.int32(matrix)) == []


def test_farm_has_no_inexact_products():
    def encode_observation(observation):
        return tokenize(observation), masks.job_mask(observation), masks.order_limits(observation)

    def run_step(state, action):
        state, report = step_with_report(RULES, state, action)
        features = jax.vmap(jax.vmap(encode_observation))(observe(RULES, state))
        return report, value_assets(RULES, state), features

    action = Action(*(jnp.zeros((rows, 2, 3), int) for rows in (RULES.max_units, RULES.max_orders)))
    assert find_inexact_products(run_step, jax.eval_shape(reset, RULES, jnp.arange(3)), action) == []


def test_hummingbird_has_no_inexact_products():
    env = make("hummingbird").replace(schedule=StaticSchedule())

    def run_step(key):
        state, outcome = env.step(env.reset(key), jnp.zeros((1, ACTION_SIZE)))
        return outcome, env.observe(state)

    assert find_inexact_products(run_step, jax.random.key(0)) == []


@pytest.mark.parametrize("name", ["script", "knn"])
def test_agent_has_no_inexact_products(name):
    if name == "knn":
        actions = [({}, {})] * 24
        tape = Tape(
            seed=0, configuration=CONFIGURATION, players=("a", "b"), rewards=(3000, 3000), actions=actions
        )
        tape_index = build_tape_index([Recording.from_tape(tape, "game", max_units=16)], "a")
        agent = create_tape_agent(tape_index, "2")  # the hybrid, which includes plain k-NN
    else:
        agent = load_agent(name)
    assert find_inexact_products(run_first_turn, agent, jax.eval_shape(reset, RULES, jnp.int32(0))) == []
