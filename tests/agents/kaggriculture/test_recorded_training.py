"""Recorded games in training: as demonstrations and as ghost opponents."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.agents.agent import bind_agent
from verdax.agents.kaggriculture.baselines import starter_agent
from verdax.agents.kaggriculture.training.demonstrations import RecordedTeacher, Reruns, is_held_out
from verdax.agents.kaggriculture.training.opponent_env import GhostBuffer, Sparring
from verdax.agents.kaggriculture.training.recorded_seats import rank_players, select_seats
from verdax.arena.fixtures import recorded_fixtures
from verdax.arena.games import attach_ghosts
from verdax.arena.parity.fuzzing import generate_tape
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture import Recording, make_rules, replay
from verdax.envs.kaggriculture.bitfields import AMOUNT, OP
from verdax.envs.kaggriculture.env import Kaggriculture
from verdax.envs.kaggriculture.state import Commands

CONFIGURATION = {"episodeSteps": 97, "weedSpawnChance": 0.05}


@pytest.fixture(scope="module")
def games():
    tapes = [generate_tape(index, CONFIGURATION) for index in range(4)]
    return [Recording.from_tape(tape, f"game {index}", max_units=16) for index, tape in enumerate(tapes)]


def test_reruns_replay_whole_demonstrations_and_hold_out_whole_games(games):
    held_out_first = sorted(range(40), key=lambda seed: not is_held_out(replace(games[0], seed=seed)))
    seeds = [*held_out_first[-3:], held_out_first[0]]  # only game 3 is held out
    games = [replace(game, seed=seed) for game, seed in zip(games, seeds, strict=True)]
    final_money = replay(games).money
    games = [
        replace(game, players=("a", "b"), rewards=tuple(money))
        for game, money in zip(games, final_money.tolist(), strict=True)
    ]
    env = Reruns.from_seats(select_seats(games), held_out_environments=4, best_player="b")

    def step(state, _):
        observation = index_tree(env.observe(state), np.s_[:, 0])
        _, _, commands = RecordedTeacher().compute_targets(None, state, observation, None)
        state, outcome = env.step(state, None)
        return state, (commands.units, outcome.score[:, 0], outcome.terminated)

    initial_state = env.reset(jax.random.split(jax.random.key(0), 32))
    _, (commands, scores, terminated) = jax.device_get(jax.lax.scan(step, initial_state, length=96))
    seats = initial_state.seat
    game_indices = np.array([seeds.index(seed) for seed in initial_state.game.seed[0].tolist()])
    assert set(game_indices[:4]) == {3}
    assert set(game_indices[4:]) == {0, 1, 2}

    observation = env.observe(initial_state)
    margins = np.diff(final_money[game_indices])[:, 0] * (2 * seats - 1)
    assert observation.outcome[:, 0].tolist() == np.sign(margins).tolist()
    assert (observation.player_rank[:, 0] == 0).tolist() == (seats == 1).tolist()

    assert terminated.sum(axis=1).tolist() == [0] * 95 + [32]
    assert scores[-1].tolist() == final_money[game_indices, seats].tolist()
    recorded_commands = np.stack(
        [games[index].commands[:, seat, :16] for index, seat in zip(game_indices, seats, strict=True)], axis=1
    )
    assert (OP.get(commands) == OP.get(recorded_commands))[OP.get(commands) != 0].all()
    assert (AMOUNT.get(commands) > 0).sum() > 100


def test_select_seats_filters_by_player_and_outcome(games):
    won = replace(games[0], players=("a", "b"), rewards=(2, 1))
    lost = replace(won, rewards=(1, 2))
    crashed = replace(won, crashes=(5, None), rewards=(None, 1))
    assert select_seats([won, lost, crashed], ["a"], winners=False) == [(won, 0), (lost, 0)]
    assert select_seats([won, lost, crashed], (), winners=True) == [(won, 0), (lost, 1), (crashed, 1)]
    with pytest.raises(VerdaxError, match="did not win"):
        select_seats([lost], ["a"], winners=True)
    with pytest.raises(VerdaxError, match="No game has the player 'c'"):
        select_seats([won], ["a", "c"], winners=False)


def test_players_are_ranked_by_lower_confidence_bound(games):
    def create_seats(label, win_count, loss_count):
        won = replace(games[0], players=(label, "other"), rewards=(2, 1))
        return [(won, 0)] * win_count + [(replace(won, rewards=(1, 2)), 0)] * loss_count

    seats = create_seats("lucky", 2, 0) + create_seats("weak", 10, 30) + create_seats("strong", 40, 10)
    assert rank_players(seats) == ["strong", "lucky", "weak"]
    assert rank_players(seats, "weak") == ["weak", "strong", "lucky"]
    with pytest.raises(VerdaxError, match="play_as is 'other'"):
        rank_players(seats, "other")


def test_ghost_and_agent_opponents_alternate_in_batch(games):
    """If the learner repeats the recording too, games against the ghost end as recorded, on any seed."""
    rules = make_rules(CONFIGURATION, max_units=16)
    [fixture] = attach_ghosts(recorded_fixtures(games[:1], None))
    ghosts = fixture.ghosts._replace(commands=np.delete(fixture.ghosts.commands, np.s_[16:-10], axis=2))
    ghost_buffer = GhostBuffer.from_ghosts([(ghosts, 0)], rules)
    env = Sparring(Kaggriculture(rules), (bind_agent(starter_agent, rules),), ghost_buffer)

    def step(state, rows):
        state, outcome = env.step(state, Commands(*jnp.split(jnp.tile(rows, (4, 1, 1)), [16], axis=2)))
        return state, outcome.reward[:, 0]

    initial_state = env.reset(jax.random.split(jax.random.key(0), 4))
    final_state, rewards = jax.lax.scan(step, initial_state, ghosts.commands[:, 1])

    expected_money = replay(games[:1]).money[0]
    assert final_state.game.money.T[1::2].tolist() == [expected_money.tolist()] * 2
    assert 1000 * rewards.sum(axis=0)[1::2] == pytest.approx([expected_money[1] - 3000] * 2, abs=0.1)
    starter_farms = 1 - final_state.seat[::2], np.array([0, 2])
    assert (final_state.game.units[starter_farms] == 1).all()
    assert (final_state.game.money[starter_farms] > 2900).all()
