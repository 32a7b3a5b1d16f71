"""The program that test_devices.py runs on several devices and hosts.

Usage: `distributed_job.py DIRECTORY STAGE...`. It prints the result of each stage in one JSON object.
"""

# ruff: noqa: E402  (hosts must connect before the first array is created)
import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

from verdax.arena.machine import start_jax

start_jax(several_hosts=True)
sys.path.insert(0, str(Path(__file__).parents[2]))  # for conftest

import jax
import jax.numpy as jnp

from conftest import Archer, Archery
from verdax.agents import training
from verdax.agents.agent import bind_agent
from verdax.agents.cloning import Cloner
from verdax.agents.common.gradients import ravel_tree
from verdax.agents.common.selection import Judge, SelectionResult
from verdax.agents.common.teachers import AgentTeacher
from verdax.agents.kaggriculture.roster import load_agent
from verdax.agents.kaggriculture.training.opponent_env import Sparring
from verdax.agents.ppo import PPO
from verdax.agents.runs import open_run, read_weights
from verdax.agents.settings.common import CloningSettings, PPOSettings
from verdax.agents.settings.farm import FarmSettings
from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import play
from verdax.envs import blocks, make
from verdax.envs.common.devices import gather_shards, map_over_devices, share
from verdax.envs.kaggriculture import Configuration, Item, Trade, command
from verdax.envs.kaggriculture.state import Commands

STEPS_PER_UPDATE = 160
# Neither the environments nor the chunks of a minibatch divide evenly among three devices.
SIZES = {
    "steps": 8 * STEPS_PER_UPDATE,
    "environments": 20,
    "rollout": 8,
    "minibatches": 2,
    "at_once": 20,
    "stagger": 1,
}
OPPONENT_ENV_BATCH_SIZE = 14


class StudentPolicy(Archer):
    def imitate(self, observation, target):
        return {"aim": target}


def sample_noisy_action(observation, key):
    return observation[0] + 0.1 * jax.random.normal(key)


def train_and_read_weights(learner, run_directory, state_field, judge=None, kill_step=None):
    def kill_at_step(step, metrics):
        if step == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)

    training.CHECKPOINT_INTERVAL_SECONDS = 0
    initial_state = learner.start(jax.random.key(0))
    with open_run(run_directory, FarmSettings()) as run:
        resumed_step = run.saved_step
        training.train(learner, initial_state, run, judge=judge, report=kill_at_step)
    weights = read_weights(run_directory, initial_state.weights, state_field)
    return {"resumed_step": resumed_step, "weights": ravel_tree(weights).tolist()}


def run_ppo(directory, kill_step=None):
    learner = PPO.create(Archery(), Archer(), PPOSettings(**SIZES, learning_rate=0.02))
    return train_and_read_weights(learner, directory / "ppo", "weights", kill_step=kill_step)


def run_ppo_until_killed(directory):
    run_ppo(directory, kill_step=4 * STEPS_PER_UPDATE)


def run_cloning(directory):
    teacher = AgentTeacher(bind_agent(sample_noisy_action, None))
    learner = Cloner.create(Archery(), teacher, StudentPolicy(), CloningSettings(**SIZES, held_out=2))
    judge = Judge(3 * STEPS_PER_UPDATE, lambda candidate, incumbent: SelectionResult(True, {}))
    return train_and_read_weights(learner, directory / "bc", "best", judge)


def run_match(directory):
    if jax.local_device_count() > 1:
        blocks.get_worker_devices = jax.local_devices  # as on accelerators
    configuration = Configuration(episode_steps=50)
    fixtures = [replace(fixture, configuration=configuration) for fixture in fresh_fixtures(600)]
    results = play(load_agent("random"), load_agent("starter"), fixtures)
    return [results.money.tolist(), results.daily_counters.tolist(), results.shops.tolist()]


def run_opponent_env(directory):
    """Each batch index must keep its opponent on any device. Indices 4 and 5, one game, span two devices."""
    farm = make("kaggriculture", max_units=4)
    opponents = tuple(bind_agent(load_agent(name), farm.rules) for name in ("random", "pass"))
    env = Sparring(farm, opponents, self_play=True)

    def buy_wheat(_, state):
        orders = command(Trade.BUY_SEED, Item.WHEAT, 1 + state.seat)[:, None, None]
        state, _ = env.step(state, Commands(jnp.zeros_like(orders), orders))
        return state

    def compute_final_money(state):
        shard = jax.lax.fori_loop(0, 30, buy_wheat, share(state, -1))
        return gather_shards(shard.game.money, OPPONENT_ENV_BATCH_SIZE, -1)

    keys = jax.random.split(jax.random.key(0), OPPONENT_ENV_BATCH_SIZE)
    state = env.reset(keys[env.get_source_indices(OPPONENT_ENV_BATCH_SIZE)])
    return jax.jit(map_over_devices(compute_final_money))(state).T.tolist()


STAGES = {
    "ppo": run_ppo,
    "killed_ppo": run_ppo_until_killed,
    "cloning": run_cloning,
    "match": run_match,
    "opponent_env": run_opponent_env,
}

if __name__ == "__main__":
    output_directory, *stage_names = sys.argv[1:]
    print(json.dumps({name: STAGES[name](Path(output_directory)) for name in stage_names}))
