"""The viewer page, against the replays and the viewer of the official package."""

import json
import sys
import webbrowser
from html.parser import HTMLParser

import msgspec
import pytest
import tyro

from verdax.arena.cli.viewer import ViewCommand
from verdax.arena.parity.reference import import_official_package
from verdax.arena.viewer import select_recording, write_viewer_page
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import import_games, load_games
from verdax.envs.kaggriculture.replays.tapes import decode_tape

NAMES = ["</script><b>Zoë & 農場</b>", "<!--<script>"]


class PageParser(HTMLParser):
    """Collects the start tags of a page, and the replay that it gives to the viewer."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.startswith("window.kaggle = "):
            assert "<" not in data
            self.replay = json.loads(data.removeprefix("window.kaggle = ").removesuffix(";"))["environment"]


@pytest.fixture(scope="module")
def official_replays():
    replays = []
    for seed, names in enumerate([["Ana", "Bo"], NAMES]):
        env = import_official_package().make("kaggriculture", {"episodeSteps": 30, "seed": seed})
        env.run(["starter", "pass"])
        replays.append(env.toJSON() | {"info": {"seed": seed, "TeamNames": names}})
    return replays


@pytest.fixture
def games_directory(tmp_path, official_replays):
    (tmp_path / "games").mkdir()
    for index, replay in enumerate(official_replays):
        (tmp_path / "games" / f"episode {index}.json").write_text(json.dumps(replay))
    return tmp_path / "games"


def test_page_holds_official_replay_with_names_as_text_and_loads_nothing(games_directory, official_replays):
    page = PageParser(write_viewer_page(games_directory, games_directory.parent / "game.html", game=1))
    assert page.replay["steps"] == official_replays[1]["steps"]
    assert page.replay["info"]["TeamNames"] == NAMES
    assert {tag for tag, _ in page.tags} == {"html", "head", "meta", "title", "script", "body", "div"}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert page.tags[2][1]["http-equiv"] == "Content-Security-Policy"


def test_command_selects_game_of_dataset_and_opens_browser_on_terminal(
    games_directory, official_replays, tmp_path, monkeypatch
):
    opened_urls = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(webbrowser, "open", opened_urls.append)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    import_games(games_directory, "games.bin")
    command = tyro.cli(ViewCommand, args=["games.bin", "--player", NAMES[1]])
    command.run()
    assert opened_urls == [(tmp_path / "episode 1.html").resolve().as_uri()]
    assert PageParser(tmp_path / "episode 1.html").replay["steps"] == official_replays[1]["steps"]
    with pytest.raises(VerdaxError, match="exists"):
        command.run()


def test_game_index_counts_only_games_that_matches_load(games_directory, official_replays):
    (games_directory / "a mismatch.json").write_text(json.dumps(official_replays[0] | {"rewards": [1, 2]}))
    expected_names = [str(games_directory / f"episode {index}.json") for index in range(2)]
    assert [recording.name for recording in load_games(games_directory)] == expected_names
    assert [select_recording(games_directory, index, None).name for index in range(2)] == expected_names


def test_invalid_input_reports_cause_and_writes_nothing(games_directory, tmp_path):
    tape = decode_tape((games_directory / "episode 0.json").read_bytes())
    tape.rewards = 1, 2
    (tmp_path / "tape.json").write_bytes(msgspec.json.encode(tape))
    for arguments, cause in [
        ((tmp_path / "tape.json", tmp_path / "game.html"), r"the file has \$1$"),
        ((games_directory, tmp_path / "game.html", 2), "indices are 0 to 1"),
        ((games_directory, tmp_path / "game.html", 0, "Cy"), "No game has the player 'Cy'"),
        ((games_directory, tmp_path / "tape.json"), r"must end in \.html"),
    ]:
        with pytest.raises(VerdaxError, match=cause):
            write_viewer_page(*arguments)
    assert not (tmp_path / "game.html").exists()
