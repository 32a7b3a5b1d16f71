"""Level selection and rendering in the Gymnasium adapter, and the flock in PettingZoo's."""

import gymnasium
import jax
import numpy as np
import pytest
from moviepy import VideoFileClip
from pettingzoo.test import parallel_api_test, parallel_seed_test
from PIL import ImageColor

from verdax.envs.adapters.gymnasium import ENVIRONMENT_IDS
from verdax.envs.adapters.pettingzoo import parallel_env
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.hummingbird import generate_level, save_levels
from verdax.envs.hummingbird.frames import BIRD_COLORS
from verdax.envs.hummingbird.observation import split
from verdax.envs.kaggriculture import Kind
from verdax.envs.kaggriculture.rendering import KIND_COLORS

BIRD_ID = ENVIRONMENT_IDS["hummingbird"]
# As in test_adapters.py, so that the compiled programs are shared.
SHORT_GAME = {"episodeSteps": 25, "turnsPerDay": 4, "townShopUnlockInterval": 1, "weedSpawnChance": 0.1}


@pytest.fixture(scope="module")
def levels():
    """Two levels, which their radii 4 and 9 identify."""
    generate = jax.jit(generate_level)
    return jax.tree.map(lambda *leaves: np.stack(leaves), generate(12, 4.0, 0.5), generate(13, 9.0, 0.5))


def reset_and_get_parameters(env, **keywords):
    parameters = split(env.reset(**keywords)[0])["parameters"].astype(float) * (11, 1)
    return tuple(parameters.round(4).ravel().tolist())


def find_color(frame, color):
    return np.argwhere((frame == ImageColor.getrgb(color)).all(axis=-1))


def test_reset_options_apply_to_one_episode():
    env = gymnasium.make(BIRD_ID, radius=5, density=0.3)
    assert reset_and_get_parameters(env, options={"radius": 9, "density": 1}) == (9, 1)
    assert reset_and_get_parameters(env, options={"radius": np.float32(4)}) == (4, 0.3)
    assert reset_and_get_parameters(env) == (5, 0.3)

    vector_env = gymnasium.make_vec(BIRD_ID, 1, max_decisions=1)
    assert reset_and_get_parameters(vector_env, options={"density": 0.2}) == (7, 0.2)
    for expected_density in (0.2, 0.5):
        observation, *_ = vector_env.step(np.zeros((1, 5)))
        assert split(observation)["parameters"][0, 1] == pytest.approx(expected_density)


def test_levels_are_sampled_or_selected(levels, tmp_path):
    save_levels(tmp_path / "two levels.json", levels)
    env = gymnasium.make(BIRD_ID, levels=tmp_path / "two levels.json")
    assert {reset_and_get_parameters(env, seed=seed) for seed in range(16)} == {(4, 0.5), (9, 0.5)}
    assert {reset_and_get_parameters(env, options={"level": 1}) for _ in range(8)} == {(9, 0.5)}
    assert reset_and_get_parameters(env, options={"radius": 6}) == (6, 0.5)
    for name in ("level", "levels"):
        options = {name: index_tree(levels, 0)}
        assert reset_and_get_parameters(gymnasium.make(BIRD_ID), options=options) == (4, 0.5)


def test_invalid_levels_are_rejected(levels, tmp_path):
    env = gymnasium.make(BIRD_ID, levels=levels)
    no_flowers = levels.flowers.replace(present=np.zeros((2, 32), bool))
    for options, message in (
        ({"radius": 99}, "radius"),
        ({"level": 2}, "level must be an integer from 0 to 1"),
        ({"level": 0, "levels": levels}, "not both"),
        ({"level": 0, "density": 1}, "`density` cannot be set"),
        ({"levels": [1]}, "not list"),
        ({"levels": tmp_path / "missing.json"}, "missing.json"),
        ({"levels": index_tree(levels, slice(0))}, "empty"),
        ({"levels": levels.replace(heights=levels.heights[0])}, r"levels.heights` has shape \(33, 33\)"),
        ({"levels": levels.replace(radius=levels.radius * np.nan)}, "NaN"),
        ({"levels": levels.replace(flowers=no_flowers)}, "without flowers"),
    ):
        with pytest.raises(VerdaxError, match=message):
            env.unwrapped.reset(options=options)
    with pytest.raises(VerdaxError, match="`radius` cannot be set"):
        gymnasium.make(BIRD_ID, levels=levels, radius=5)


def test_frame_shows_the_bird_at_its_position(levels):
    env, level = gymnasium.make(BIRD_ID, render_mode="rgb_array"), index_tree(levels, 0)
    with pytest.raises(VerdaxError, match="before `render`"):
        env.unwrapped.render()
    env.reset(options={"level": level.replace(flowers=level.flowers.replace(present=np.arange(32) < 1))})
    pixels = find_color(env.render(), BIRD_COLORS[0])
    # The line to the target has the same color, so the pixels reach from the bird to that flower.
    for x, z in ((level.start.x, level.start.z), (level.flowers.x[0], level.flowers.z[0])):
        expected_pixel = (48 + (12 - z) * 512 / 24, (12 + x) * 512 / 24)
        assert np.linalg.norm(pixels - expected_pixel, axis=1).min() < 3


def test_vector_env_renders_each_farm():
    options = {"configuration": SHORT_GAME, "render_mode": "rgb_array"}
    env = gymnasium.make_vec(ENVIRONMENT_IDS["kaggriculture"], 2, **options)
    env.reset(seed=0)
    for _ in range(12):
        observation, *_ = env.step(np.zeros(env.action_space.shape, int))
    weed_counts = (observation["tiles"][..., 0] == Kind.WEED).sum(axis=(1, 2))
    drawn_counts = [len(find_color(frame, KIND_COLORS[Kind.WEED])) / 35**2 for frame in env.render()]
    assert weed_counts.all() and drawn_counts == pytest.approx(weed_counts, abs=0.5)  # markers cover a part


@pytest.mark.filterwarnings("ignore:.*Overwriting existing videos")
@pytest.mark.parametrize(
    ("name", "options", "fps"),
    [("hummingbird", {"max_decisions": 24}, 10), ("kaggriculture", {"configuration": SHORT_GAME}, 24)],
)
def test_record_video_writes_every_frame(name, options, fps, tmp_path):
    env = gymnasium.make(ENVIRONMENT_IDS[name], render_mode="rgb_array", **options)
    with gymnasium.wrappers.RecordVideo(env, str(tmp_path)) as recorder:
        recorder.reset(seed=0)
        first_frame = env.render()
        for _ in range(24):
            recorder.step(np.ones(env.action_space.shape, int))
    with VideoFileClip(tmp_path / "rl-video-episode-0.mp4") as clip:
        assert clip.fps == fps and clip.duration == pytest.approx(25 / fps, abs=0.05)
        assert abs(clip.get_frame(0) - first_frame.astype(float)).mean() < 4


def test_flock_passes_pettingzoo_checks(recwarn):
    def create_env():
        return parallel_env("hummingbird", mode="compete", max_decisions=6, render_mode="rgb_array")

    parallel_api_test(create_env())
    parallel_seed_test(create_env)
    assert not [warning for warning in recwarn if "pettingzoo" in warning.filename]
    env = create_env()
    observations, infos = env.reset(seed=0, options={"radius": 11})
    assert env.agents == ["bird_0", "bird_1"] and infos["bird_1"]["score"] == 0
    assert observations["bird_1"] in env.observation_space("bird_1")
    assert split(observations["bird_1"][:53])["parameters"][0] == pytest.approx(1)
    assert [len(find_color(env.render(), color)) > 0 for color in BIRD_COLORS] == [True, True, False, False]
