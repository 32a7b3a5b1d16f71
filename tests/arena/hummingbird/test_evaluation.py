"""Rollouts, statistics, reports and level design. All rollouts share one compiled program."""

import math
import sys
from functools import partial

import jax
import numpy as np
import pytest
from jax.tree_util import Partial
from PIL import Image

from verdax.agents.hummingbird import roster
from verdax.agents.hummingbird.baselines import compute_scripted_action, sample_random_action
from verdax.agents.hummingbird.roster import Birds
from verdax.arena.hummingbird import flights, level_design, pictures
from verdax.arena.hummingbird.flights import (
    fly,
    generate_layout,
    generate_uniform_layouts,
    layouts,
    record,
    resample_starts,
    rows,
)
from verdax.arena.hummingbird.settings import DesignSettings
from verdax.arena.hummingbird.summary import summarise
from verdax.arena.hummingbird.surveys import evaluate_worst_tenth
from verdax.envs.common.errors import VerdaxError
from verdax.envs.hummingbird.design import Design
from verdax.envs.hummingbird.level import Obstacles
from verdax.envs.hummingbird.level_file import PlayTest, load_levels, save_levels
from verdax.envs.hummingbird.settings import Senses


def compute_mixed_action(weights, constant_action, observation, key):
    scripted, random = compute_scripted_action(observation, key), sample_random_action(observation, key)
    return weights[0] * scripted + weights[1] * random + constant_action


def make_bird(script_weight=0, random_weight=0, constant_action=(0, 0, 0, 0, 0)):
    """The arguments are traced, so that all these birds share one compiled program."""
    weights = np.float32([script_weight, random_weight])
    return Partial(compute_mixed_action, weights, np.float32(constant_action))


SCRIPTED_BIRD = make_bird(script_weight=1)
RANDOM_BIRD = make_bird(random_weight=1)
STATIONARY_BIRD = make_bird()


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(flights, "BLOCK_SIZE", 8)


@pytest.fixture
def run_eval(command_line, monkeypatch):
    monkeypatch.setattr(roster, "BASELINE_AGENTS", {"script": SCRIPTED_BIRD, "stationary": STATIONARY_BIRD})
    return partial(command_line, "eval")


def make_flat_levels(start_heights):
    """Levels without hills or obstacles, in which the bird starts above a flower of height 0.5."""
    levels = layouts(range(len(start_heights)), 3, 0.1)
    zeros = jax.tree.map(np.zeros_like, levels)
    coordinates = np.float32([[0, *[8] * 31]] * len(start_heights))
    return zeros.replace(
        flowers=levels.flowers.replace(x=coordinates, z=coordinates, height=zeros.flowers.height + 0.5),
        start=zeros.start.replace(height=np.float32(start_heights)),
    )


def test_stationary_bird_has_its_start_height_and_hovers_only_near_nectar():
    results = fly(STATIONARY_BIRD, Senses(), make_flat_levels([0.9, 1.1, 3]))
    assert results.height == pytest.approx([0.9, 1.1, 3], rel=1e-4)
    assert results.hovering.tolist() == [1, 0, 0]
    assert (results.first.tolist(), results.decisions.tolist()) == ([1000] * 3, [1000] * 3)
    assert not results.success.any()


def test_climb_matches_the_closed_form_and_ends_in_one_collision():
    bird, levels = make_bird(constant_action=(0, 1, 0, 0, 0)), make_flat_levels([1])
    trajectory = record(bird, Senses(), rows(levels, 0))
    ticks = 5 * np.arange(40)
    expected_heights = 1 + 0.0192 * (ticks - 24 * (1 - 0.96**ticks))
    assert trajectory.position[:40, 1] == pytest.approx(expected_heights, abs=1e-4)
    results = fly(bird, Senses(), levels)
    assert results.collisions == trajectory.collisions[-1] == 1
    assert results.height == pytest.approx(trajectory.position[1:, 1].mean(), rel=1e-4)


def test_nan_action_is_rejected():
    with pytest.raises(VerdaxError, match="NaN"):
        fly(make_bird(constant_action=(math.nan, 0, 0, 0, 0)), Senses(), make_flat_levels([1]))


def test_episode_is_independent_of_its_batch_and_of_saving_its_level(tmp_path):
    levels = layouts(range(10), np.linspace(3, 11, 10), 0.5)
    save_levels(tmp_path / "levels.json", rows(levels, [9, 0]))
    bird = make_bird(script_weight=1, random_weight=0.1)
    batch_results = fly(bird, Senses(), levels)
    file_results = fly(bird, Senses(), load_levels(tmp_path / "levels.json"))
    jax.tree.map(np.testing.assert_array_equal, rows(batch_results, [9, 0]), file_results)
    trajectory = record(bird, Senses(), generate_layout(seed=0, radius=3, density=0.5))
    assert file_results.decisions[1] == len(trajectory.position) - 1 < 1000
    assert (fly(bird, Senses(), levels, seed=1).height != batch_results.height).all()


def test_resampled_start_depends_only_on_level_seed_and_start_index():
    levels = layouts([3, 3, 3, 4], 7, 0.5)
    resampled = resample_starts(levels, [0, 1, 0, 0])
    assert resampled.start.x[0] == resampled.start.x[2]
    assert len({*resampled.start.x, *levels.start.x}) == 5


def test_intervals_match_worked_examples():
    template = rows(fly(STATIONARY_BIRD, Senses(), make_flat_levels([1])), [0] * 10)
    results = template.replace(collected=np.array([4] * 8 + [0] * 2), collisions=np.arange(10))
    summary = summarise([results])
    assert (summary.success, summary.flowers, summary.collisions) == (0.8, 3.2, 4.5)
    assert summary.intervals["success"] == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert summary.intervals["collisions"] == pytest.approx((2.334, 6.666), abs=1e-3)
    assert summarise([rows(results, [0])]).intervals["collisions"] is None
    # Student's interval. A bootstrap would give the range, since it draws one bird thrice with p = 1/27.
    three_birds = summarise([results.replace(collisions=results.collisions + extra) for extra in (0, 1, 5)])
    assert three_birds.collisions == 6.5
    assert three_birds.intervals["collisions"] == (0, pytest.approx(13.072, abs=1e-3))


def test_script_clears_most_default_layouts_and_random_bird_collects_nothing(run_eval):
    report = run_eval("hummingbird script --layouts 16 --seed 40 --json")
    levels = layouts(range(40, 56), 7, 0.5)
    assert report["flowers"] == fly(SCRIPTED_BIRD, Senses(), levels).collected.mean()
    assert report["success"] > 0.7
    assert report["collisions"] < 0.5
    assert report["planted"] == 14
    assert fly(RANDOM_BIRD, Senses(), rows(levels, slice(8))).collected.sum() == 0


def test_command_reports_the_grid_and_writes_pictures(run_eval, monkeypatch):
    monkeypatch.setattr(pictures, "DECISIONS_PER_FRAME", 100)
    report = run_eval(
        "hummingbird script --layouts 1 --radius 3 --density 0.1 --grid-layouts 1 --json "
        "--heat-map grid.png --picture flight.png --animation flight.gif"
    )
    expected_cells = [(r, c) for r in (3, 5, 7, 9, 11) for c in (0.1, 0.3, 0.5, 0.7, 1)]
    assert np.allclose([(cell["radius"], cell["density"]) for cell in report["grid"]], expected_cells)
    assert report["grid"][0]["decisions"] == report["decisions"]
    assert (report["grid"][0]["success"], report["grid"][-1]["success"]) == (1, 0)
    with Image.open("flight.gif") as animation:
        assert animation.n_frames == math.ceil(report["decisions"] / 100) + 1
    for name in ("grid.png", "flight.png"):
        with Image.open(name) as picture:
            assert np.std(picture) > 20

    level = generate_layout(seed=0, radius=3, density=0.1)
    pictures.render_flight(Birds([SCRIPTED_BIRD], Senses()), level).save("rendered.png")
    with Image.open("rendered.png") as rendered, Image.open("flight.png") as expected:
        np.testing.assert_array_equal(rendered.convert("RGB"), expected.convert("RGB"))


def test_worst_tenth_is_ranked_and_rescored_from_other_starts():
    report = evaluate_worst_tenth(Birds([SCRIPTED_BIRD], Senses()), 20, seed=7)
    results = fly(SCRIPTED_BIRD, Senses(), generate_uniform_layouts(range(7, 27)))
    collected_fraction = results.collected / results.planted
    assert collected_fraction[np.array(report.seeds[0]) - 7].tolist() == sorted(collected_fraction)[:2]
    assert report.rescored.planted == report.found.planted
    assert report.rescored.height != report.found.height
    assert "from fresh starts: 2 layouts" in report.format_text()


def test_play_test_pools_the_episodes_of_several_birds():
    birds = Birds([SCRIPTED_BIRD, STATIONARY_BIRD], Senses())
    easy, infeasible = level_design.run_play_tests(birds, layouts(0, [3, 11], [0.1, 1]), start_count=2)
    assert (easy.play_test.episodes, easy.play_test.success, easy.play_test.flowers) == (4, 0.5, 2)
    assert (infeasible.planted, infeasible.play_test.success) == (32, 0)


def test_designed_levels_are_evaluated_on_held_out_starts(run_eval, monkeypatch):
    start_indices_by_call = []

    def record_start_indices(levels, start_indices):
        start_indices_by_call.append(set(start_indices))
        return resample_starts(levels, start_indices)

    monkeypatch.setattr(level_design, "CANDIDATE_BATCH_SIZE", 1)
    monkeypatch.setattr(level_design, "resample_starts", record_start_indices)
    result = run_eval("design script --success 1 --count 1 --starts 4 --out easy.json --json")
    *selection_indices, final_indices, doubled_time_indices = start_indices_by_call
    assert doubled_time_indices == final_indices
    assert final_indices.isdisjoint(set().union(*selection_indices))
    assert result["success"] > 0.7
    assert load_levels("easy.json").seed.tolist() == [level["seed"] for level in result["levels"]]
    assert run_eval("hummingbird script --levels easy.json --starts 4").startswith("1 layout")


@pytest.mark.parametrize(("space", "expected_seeds"), [("full", [2]), ("paper", [1])])
def test_design_rejects_a_level_that_is_hard_only_for_lack_of_time(
    monkeypatch, tmp_path, space, expected_seeds
):
    def run_fake_play_tests(birds, levels, start_count, first_start_index, max_decisions=1000):
        rates = {1000: [1, 0.5, 0.5, 0], 2000: [1, 1, 0.55, 0.5]}[max_decisions]
        play_tests = [PlayTest(start_count, rate, (0, 1), 0, 0) for rate in rates]
        return [
            level_design.PlayTestedLevel(seed, 0, 0, 0, play_tests[seed]) for seed in levels.seed.tolist()
        ]

    monkeypatch.setattr(level_design, "run_play_tests", run_fake_play_tests)
    settings = DesignSettings(success=0.5, count=1, tries=4, space=space)
    result = level_design.design_levels(Birds([SCRIPTED_BIRD], Senses()), settings, tmp_path / "levels.json")
    assert [level.seed for level in result.levels] == expected_seeds
    assert result.doubled_time_success == {"full": 0.55, "paper": 1}[space]
    assert "Twice the time" in result.format_summary("levels.json")
    regenerated = flights.generate_designed_layouts(expected_seeds, Design(**result.levels[0].design))
    saved = load_levels(tmp_path / "levels.json")
    jax.tree.map(np.testing.assert_array_equal, saved.obstacles, regenerated.obstacles)
    np.testing.assert_array_equal(saved.flowers.axis.y[:, :4], regenerated.flowers.axis.y[:, :4])


def test_longer_time_limit_lets_the_script_clear_a_dense_level():
    levels = layouts(0, 5, 1)
    short, long = (fly(SCRIPTED_BIRD, Senses(), levels, max_decisions=limit) for limit in (300, 2000))
    assert (short.decisions[0], short.success[0], long.success[0]) == (300, False, True)


def test_flight_picture_shows_flower_axes_and_nearby_obstacles():
    from matplotlib.figure import Figure

    level = rows(make_flat_levels([1]), 0)
    is_pillar = np.float32(np.arange(16) == 0)
    level = level.replace(obstacles=Obstacles(5 * is_pillar, 0 * is_pillar, is_pillar, 3 * is_pillar))
    position = np.float32([[x, 1, 1.2] for x in range(9)])  # within 0.3 m of the pillar only at x = 5
    figure = Figure()
    pictures._FlightPlot(figure, flights.FlightTrajectory(level, position, np.ones((9, 32)), np.zeros(9)))
    artists = {artist.get_label(): artist for axes in figure.axes for artist in axes.get_children()}
    [band] = artists["Obstacle within 0.3 m"].get_paths()
    assert (set(band.vertices[:, 0].round(2)), band.vertices[:, 1].max()) == ({0.45, 0.55}, 3)
    axis = level.flowers.axis[0]
    np.testing.assert_allclose(
        artists["Flower axis"].get_xydata()[1], [1.3 * axis.x, 1.3 * axis.z], rtol=1e-5
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("hummingbird script --radius 12", "radius"),
        ("hummingbird script --density nan", "density"),
        ("hummingbird script --layouts 100001", "layouts.*100000"),
        ("hummingbird script --seed 2147483000", "`seed`.*training"),
        ("hummingbird script --layouts 3 --shown 3", "`shown`"),
        ("hummingbird script --levels existing.json --radius 5", "`radius` is 5"),
        ("hummingbird script --levels existing.json", r"existing\.json.*`version`"),
        ("hummingbird script --levels existing.json --suite tilted", "`suite` is tilted"),
        ("hummingbird script --suite tilted --density 1", "`density` is 1.*suite tilted"),
        ("hummingbird script --suite tilted --layouts 513", "`layouts` is 513.*512"),
        ("hummingbird script --picture flight.gif", r"\.png"),
        ("hummingbird script --animation absent/flight.gif", "directory"),
        ("design script --success 50 --out new.json", "success"),
        ("design script --success 0.5 --out existing.json", "exists"),
        ("design stationary --success 1 --count 1 --tries 1 --out new.json", "Only 0 of 1.*never cleared 1"),
    ],
)
def test_invalid_arguments_report_cause_and_write_nothing(run_eval, tmp_path, arguments, cause):
    (tmp_path / "existing.json").write_text("{}")
    with pytest.raises(SystemExit, match=f"^error: .*{cause}.*$"):
        run_eval(arguments)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"existing.json": "{}"}


def test_missing_matplotlib_error_names_the_extra(run_eval, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="--extra plots"):
        run_eval("hummingbird script --heat-map grid.png")
