"""Parity on recorded Kaggle games. These tests are skipped if the recordings are absent."""

import gzip
import json

import pytest

from verdax.arena.parity import check_parity
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Game, load_games, replay
from verdax.envs.kaggriculture.replays.loading import read_tapes


def test_ladder_games_match_at_every_step(shared_games):
    files = list(shared_games.glob("ladder/*"))
    parity = check_parity(read_tapes(shared_games / "ladder"))
    assert (parity.details, parity.games, parity.transitions) == ([], len(files), 719 * len(files))


def test_tapes_and_replays_end_with_their_recorded_money(shared_games):
    games = load_games([shared_games / "ladder", *sorted(shared_games.glob("replays/episode-*"))])
    assert replay(games).money.tolist() == [list(game.rewards) for game in games]


def test_game_continues_from_a_kaggle_replay(shared_games):
    path = shared_games / "replays/episode-94636230-replay.json.gz"
    stored = json.loads(gzip.decompress(path.read_bytes()))
    (recording,) = load_games([path])
    # Step 648 starts a day, so the bags, whose keys the file has sorted, are empty.
    observations = [seat["observation"] for seat in stored["steps"][648]]
    for game in (Game({"seed": recording.seed}, observations), Game.from_recording(recording, 671)):
        for seats in stored["steps"][game.observation(0).step + 1 :]:
            game.step([seat["action"] for seat in seats])
            expected = [seat["observation"]["private"] for seat in seats]
            assert [game.observation(player).private for player in (0, 1)] == expected
        assert game.money == stored["rewards"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("agent-log.json", "not a Kaggriculture replay"),
        ("both-agents-crashed.json", "crashed before play"),
        ("engine-1.32.6.json.gz", "rules of 1.32.6"),
    ],
)
def test_unusable_files_are_rejected_with_their_cause(shared_games, name, cause):
    with pytest.raises(VerdaxError, match=f"{name}.*{cause}"):
        load_games([shared_games / "replays" / name])
