"""The learners and the arena lower for CUDA. The engines' own tests cover their steps."""

import jax
import numpy as np
import pytest

from verdax.agents.agent import bind_agent
from verdax.agents.cloning import Cloner
from verdax.agents.hummingbird.factory import make_learner
from verdax.agents.kaggriculture.network.presets import create_policy
from verdax.agents.kaggriculture.network.privileged_game import PrivilegedGame
from verdax.agents.kaggriculture.roster import load_agent
from verdax.agents.kaggriculture.script.files import SHIPPED, load_parameters
from verdax.agents.kaggriculture.training.demonstrations import ScriptTeacher
from verdax.agents.kaggriculture.training.opponent_env import Sparring
from verdax.agents.ppo import PPO
from verdax.agents.settings.common import CloningSettings, PPOSettings
from verdax.agents.settings.farm import NetworkSettings
from verdax.agents.settings.hummingbird import HummingbirdSettings
from verdax.arena.games.match_step import (
    DayInputs,
    DayRecord,
    MatchState,
    play_steps_with_agents,
    play_steps_with_commands,
)
from verdax.envs.common.schedule import StaticSchedule
from verdax.envs.kaggriculture import make_rules, reset
from verdax.envs.kaggriculture.env import Kaggriculture

RULES = make_rules(schedule=StaticSchedule())


def create_farm_ppo():
    policy = create_policy(NetworkSettings("full", depth=1), accelerated=True, reward="win")
    return PPO.create(PrivilegedGame(RULES, reward="win"), policy, PPOSettings())


def create_script_cloner():
    env = Sparring(Kaggriculture(RULES), (bind_agent(load_agent("starter"), RULES),))
    teacher = ScriptTeacher(RULES, load_parameters(SHIPPED))
    return Cloner.create(env, teacher, create_policy(NetworkSettings()), CloningSettings(held_out=0))


def create_hummingbird_ppo():
    return make_learner(HummingbirdSettings())


def assert_lowers(function, *arguments):
    program = function.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in program
    assert "callback" not in program


@pytest.mark.parametrize("create_learner", [create_farm_ppo, create_script_cloner, create_hummingbird_ppo])
def test_update_lowers(create_learner, monkeypatch):
    # cuDNN's attention queries the library's version even when it is only traced.
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)
    learner = create_learner()
    assert_lowers(type(learner).update, learner, jax.eval_shape(learner.start, jax.random.key(0)))


def test_match_steps_lower():
    rows = np.zeros((8, RULES.max_units + RULES.max_orders), np.int32)
    day_rows = np.zeros((8, 24, 2, rows.shape[1]), np.int32)
    inputs = DayInputs(day_rows, day_rows > 0, np.zeros(2, bool), np.True_, np.zeros((100, 2, 8), np.int8))
    state = MatchState.create_initial(reset(RULES, range(8)), rows[:, 0], 30)
    record = DayRecord.create_empty(inputs)
    assert_lowers(
        play_steps_with_commands, RULES, state, record, (rows, rows), inputs, np.array([0, 24], np.int32)
    )
    agents = {0: bind_agent(load_agent("starter"), RULES)}
    assert_lowers(play_steps_with_agents, RULES, state, agents, {0: None}, inputs, np.int32(24))
