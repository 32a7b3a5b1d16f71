"""Notebook output, and the analyses that the notebooks use."""

import base64
import io
import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from verdax.agents.kaggriculture.baselines import pass_agent, starter_agent
from verdax.arena.compare import Comparison
from verdax.arena.curves import curves, read_metrics
from verdax.arena.diary import Diary
from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.flips import flips_chart
from verdax.arena.games import MatchResults, play
from verdax.arena.pages import Page, create_histogram, create_table_page
from verdax.arena.towns import explained_by_shops, pinned_seeds, seeds_that_gave, towns_page
from verdax.envs import make
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.rendering import Picture, open_figure
from verdax.envs.hummingbird import rendering as bird_rendering
from verdax.envs.kaggriculture import Configuration, Game, Kind, make_rules, reset, to_observation
from verdax.envs.kaggriculture.rendering import KIND_COLORS, get_first_game, render_farm_state

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def draw_figure(picture):
    with open_figure(picture.size) as figure:
        picture.draw(figure)
    return figure


def count_pixels(png, hex_color):
    pixels = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))
    return (pixels == list(bytes.fromhex(hex_color.removeprefix("#")))).all(axis=-1).sum()


def create_results(money, shops=None):
    """Create results with `money` of shape [game, side], and one game per seed."""
    game_count = len(money)
    return MatchResults(
        fresh_fixtures(2 * game_count)[::2],
        money=np.array(money),
        shops=np.zeros((game_count, 8), int) if shops is None else shops,
        counter_totals=None,
        daily_counters=None,
        peak_debt=np.zeros((game_count, 2), int),
        collapsed=np.zeros((game_count, 2), bool),
        ghost_count=0,
        failures={},
    )


@pytest.fixture(scope="module")
def farm_state():
    return jax.tree.map(np.array, reset(make_rules(), [1, 2, 3], np.full((8, 3), 7)))


@pytest.fixture(scope="module")
def bird_state():
    return make("hummingbird").reset(jax.random.split(jax.random.key(0), 2))


def test_notebooks_are_found():
    assert NOTEBOOKS


def test_farm_state_renders_tiles_of_first_game(farm_state):
    tiles = farm_state.tiles.copy()
    tiles[:3, 0, 0], tiles[3, 1, 0], tiles[:9, :, 1] = Kind.MELON, Kind.TOMATO, Kind.CARROT
    png = farm_state.replace(tiles=tiles)._repr_png_()
    # Carrots are only in the second game, so their pixels are those of the legend.
    melon_area, tomato_area, legend_area = (
        count_pixels(png, KIND_COLORS[kind]) for kind in (Kind.MELON, Kind.TOMATO, Kind.CARROT)
    )
    assert (melon_area - legend_area) / (tomato_area - legend_area) == pytest.approx(3, rel=0.1)


def test_game_renders_current_state():
    game = Game({"seed": 0})
    legend_area = count_pixels(game._repr_png_(), KIND_COLORS[Kind.MELON])
    game.state = game.state.replace(tiles=game.state.tiles.at[0, 0].set(Kind.MELON))
    assert count_pixels(game._repr_png_(), KIND_COLORS[Kind.MELON]) > legend_area


def test_batch_first_and_batch_last_states_render_equally(farm_state):
    batch_first = jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), farm_state)
    assert jax.tree.all(jax.tree.map(np.array_equal, get_first_game(batch_first), get_first_game(farm_state)))
    assert "the first of 3" in draw_figure(render_farm_state(batch_first)).get_suptitle()


def test_rendering_with_rules_hides_unopened_shops(farm_state):
    assert "Yarn" in draw_figure(render_farm_state(farm_state)).get_suptitle()
    assert "none yet" in draw_figure(render_farm_state(farm_state, make_rules())).get_suptitle()


def test_bird_state_marks_emptied_flowers(bird_state):
    state = bird_state.replace(nectar=bird_state.nectar.at[0, :3].set(0))
    figure = draw_figure(bird_rendering.render_state(state))
    points_by_label = {line.get_label(): line.get_xydata() for line in figure.axes[1].lines}
    flowers = state.level.flowers
    assert np.allclose(points_by_label["Emptied flower"], np.transpose([flowers.x[0, :3], flowers.z[0, :3]]))
    assert len(points_by_label["Flower"]) == 11 and "the first of 2" in figure.texts[0].get_text()
    assert state._repr_png_() == bird_rendering.render_state(state).to_bytes(".png")


@pytest.mark.parametrize("transform", [np.shape, np.sum, lambda leaf: leaf[..., :0], lambda leaf: None])
def test_state_without_game_has_no_png(farm_state, bird_state, transform):
    assert [jax.tree.map(transform, state)._repr_png_() for state in (farm_state, bird_state)] == [None, None]


def test_missing_matplotlib_omits_only_images(farm_state, bird_state, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert farm_state._repr_png_() is None and bird_state._repr_png_() is None
    page = Page("Title", ["Paragraph", create_histogram("Chart", "x", "y", [1])])
    (text_output,) = page.render_notebook_outputs()
    assert text_output["text/plain"] == "Title\n\nParagraph"
    with pytest.raises(VerdaxError, match="--extra plots"):
        render_farm_state(farm_state).save(tmp_path / "farm.png")
    assert not list(tmp_path.iterdir())


def test_png_preserves_similar_colors():
    pixels = np.random.default_rng(0).integers(256, size=(100, 100, 3), dtype=np.uint8)
    pixels[:20], pixels[20:40] = (200, 200, 100), (200, 201, 100)
    png = Picture((1, 1), lambda figure: figure.figimage(pixels))._repr_png_()
    assert count_pixels(png, "#c8c864") == count_pixels(png, "#c8c964") == 2000


def test_notebook_outputs_have_escaped_html_and_png_per_chart():
    page = Page("<i>", ["$1 or $2", create_histogram("Chart", "x", "y", [0, 0])])
    text_output, chart_output = page.render_notebook_outputs()
    assert text_output["text/html"] == "<p><b>&lt;i&gt;</b></p><p><span>$</span>1 or <span>$</span>2</p>"
    assert Image.open(io.BytesIO(base64.b64decode(chart_output["image/png"]))).size == (800, 360)


def test_text_page_preserves_spacing():
    (output,) = Page.from_text("a  <\n\nb").render_notebook_outputs()
    assert output == {"text/html": "<pre>a  &lt;\n\nb</pre>", "text/plain": "a  <\n\nb"}


def test_table_page_formats_numbers_as_dollars():
    page = create_table_page("Title", [["", "Here"], ["Money", 1234.4], ["Fraction", "5%"]])
    assert page.parts == [[["", "Here"], ["Money", "$1,234"], ["Fraction", "5%"]]]


def test_diary_matches_player_observations():
    configuration = {"episodeSteps": 100}
    diary = Diary.of(starter_agent, pass_agent, fresh_fixtures(2, 5, configuration=configuration)[1])
    assert [state.step for state in diary.states] == list(range(100))
    assert diary.states[-1].money.tolist() == diary.results.money[0, ::-1].tolist()
    observation = to_observation(diary.noon(3), 0, Configuration.parse(configuration))
    assert diary.prices[84].tolist() == list(observation["market"]["prices"].values())
    (shop,) = observation["town"]["unlocked_shops"]
    shop_table = diary.page().parts[0]
    assert shop_table[1][:2] == [shop.replace("_", " ").capitalize(), "3"]
    assert len(diary.page().render_notebook_outputs()) == 3
    titles = [axes.get_title() for axes in draw_figure(diary.farms([0, 4])).axes]
    assert titles == ["Day 0: $3,000", "Day 4: $3,000"]
    with pytest.raises(VerdaxError, match="days 0 to 4"):
        diary.noon(5)


def test_pinned_seed_opens_requested_shops():
    (seed,) = pinned_seeds(["YARN_STORE"], 1)
    results = play(starter_agent, pass_agent, fresh_fixtures(2, seed, True, {"episodeSteps": 100}))
    assert seeds_that_gave(results, ["YARN_STORE"]) == [seed] and not seeds_that_gave(results, ["BAKERY"])
    (table,) = towns_page("Towns", {"Game": results}, shown=2).parts
    assert table[1] == ["Game", "Yarn store", ""]
    with pytest.raises(VerdaxError, match="Only 0 of 10 seeds"):
        pinned_seeds(["BAKERY"] * 8, 1, range(10))
    with pytest.raises(VerdaxError, match="PET_CAFE"):
        pinned_seeds(["Pet cafe"], 1)


def test_explained_by_shops_recovers_variance_fraction():
    rng = np.random.default_rng(0)
    shops = rng.integers(8, size=(4000, 8))
    money = shops[:, 0] + shops[:, 3] + rng.normal(0, np.sqrt(2 * np.arange(8).var()), len(shops))
    results = create_results(np.transpose([money, money]), shops)
    fractions = [explained_by_shops(results, shop_count) for shop_count in (1, 3, 8)]
    assert fractions == pytest.approx([0.25, 0.25, 0.5], abs=0.03)
    with pytest.raises(VerdaxError, match="too few"):
        explained_by_shops(create_results(results.money[:5], shops[:5]))


def test_flips_chart_plots_both_margins():
    candidate, baseline = create_results([[5, 1], [1, 3], [9, 1]]), create_results([[0, 1], [4, 3], [2, 1]])
    (axes,) = draw_figure(flips_chart(Comparison.of(candidate, baseline)).picture()).axes
    points_by_label = {line.get_label(): line.get_xydata().tolist() for line in axes.lines[:3]}
    assert points_by_label == {"Same result: 1": [[1, 8]], "Gained: 1": [[-1, 4]], "Lost: 1": [[1, -2]]}


def test_flips_chart_counts_loss_to_draw_as_gain():
    comparison = Comparison.of(create_results([[1, 1]]), create_results([[0, 1]]))
    (axes,) = draw_figure(flips_chart(comparison).picture()).axes
    assert [line.get_label() for line in axes.lines[:3]] == ["Same result: 0", "Gained: 1", "Lost: 0"]


def test_curves_skip_missing_values_and_truncated_line(tmp_path):
    records = [{"step": step} | ({"score": 2 * step} if step > 2 else {}) for step in range(1, 51)]
    (tmp_path / "metrics.jsonl").write_text(
        "".join(json.dumps(record) + "\n" for record in records) + '{"ste'
    )
    assert read_metrics(tmp_path) == records
    values, means = draw_figure(curves(tmp_path, {"score": "Score"})).axes[0].lines
    assert len(values.get_xydata()) == 48 and means.get_xydata()[0].tolist() == [3.5, 7]
    with pytest.raises(VerdaxError, match="'loss', only score, step"):
        curves(tmp_path, {"loss": "Loss"})


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_saved_notebook_has_images_and_no_warnings(path):
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not [output for output in outputs if output.get("name") == "stderr" or "traceback" in output]
    assert path.stat().st_size < 600_000
