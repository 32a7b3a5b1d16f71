"""A stateful batch of episodes with a NumPy interface. Every adapter wraps one."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium.utils import seeding
from jax import Array
from jaxtyping import Bool, Float, Shaped, UInt, UInt8

from verdax.envs.adapters.task import Info, Task, seeds_to_keys, validate_integer
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.contract import Environment, Outcome

RENDER_MODES = ["rgb_array"]
_SAMPLED_SEED_LIMIT = 2**31  # exclusive, as on Kaggle

EnvMask = Bool[np.ndarray, " env"]
Frame = UInt8[np.ndarray, "row column 3"]
AdapterOutput = tuple[Any, Info]  # the result of `Task.convert_observation`


class _ObservedState(NamedTuple):
    """The environment's native state and observation."""

    state: Any
    observation: Any


class EpisodeBatch:
    """`size` episodes of `task`, which are never reset automatically.

    A `seat` axis or parameter indexes `task.seats`, the players that the caller controls.
    """

    def __init__(self, task: Task, size: int) -> None:
        self.task = task
        self.size = size
        # Each samples the seeds of one environment's unseeded episodes.
        self.generators = [np.random.default_rng() for _ in range(size)]
        self.ended = np.zeros(size, bool)
        self._seats = np.asarray(task.seats)
        self._seeds = np.zeros(size, np.uint64)
        self._action_shape = task.get_action_spec().shape
        self._current: _ObservedState | None = None
        self._output: AdapterOutput = None, {}

    def reset(
        self,
        seeds: Sequence[int | None] | None = None,
        reset_mask: EnvMask | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Start new episodes where `reset_mask` is true, by default everywhere.

        `seeds` has one entry for each environment. A seed also determines that environment's later episodes.
        `options`, which are among `task.reset_options`, apply to these episodes only.
        """
        env = self.task.apply_reset_options(options or {})
        seeds = [validate_seed(seed) for seed in seeds] if seeds else [None] * self.size
        if reset_mask is None:
            reset_mask = np.ones(self.size, bool)
        if self._current is None:
            if not reset_mask.all():
                raise VerdaxError(
                    f"The first reset must include all {self.size} environments, "
                    f"but reset_mask selects {reset_mask.sum()}"
                )
            self._current = _create_zero_state(self.task, self.size)

        for index in np.flatnonzero(reset_mask).tolist():
            seed = seeds[index]
            if seed is None:
                self._seeds[index] = self.generators[index].integers(_SAMPLED_SEED_LIMIT)
            else:
                self.generators[index], _ = seeding.np_random(seed)
                self._seeds[index] = seed
        seed_words = np.stack(np.divmod(self._seeds, np.uint64(2**32)), axis=-1).astype(np.uint32)
        self._current, self._output = _restart_episodes(
            self.task.convert_observation, env, self._current, reset_mask, seed_words
        )
        self.ended = self.ended & ~reset_mask

    def parse_action(self, action: Any, *batch_shape: int) -> Shaped[np.ndarray, "*batch value"]:
        """Return `action` as a numeric array of one seat's action shape, preceded by `batch_shape`."""
        expected_shape = (*batch_shape, *self._action_shape)
        try:
            array = np.asarray(action)
        except ValueError:
            raise VerdaxError(
                f"action must have shape {expected_shape}, not rows of unequal length"
            ) from None
        if array.dtype.kind not in "iuf":
            raise VerdaxError(
                f"action must be an array of numbers with shape {expected_shape}, not {action!r}"
            )
        if array.shape != expected_shape:
            raise VerdaxError(f"action must have shape {expected_shape}, not {array.shape}")
        return array

    def step(
        self, action: Shaped[np.ndarray, "env seat value"], allow_ended: bool = False
    ) -> tuple[Float[np.ndarray, "env seat"], EnvMask, EnvMask]:
        """Apply `action`, and return reward, terminated and truncated. An error changes no episode.

        Without `allow_ended`, it is an error if any episode has ended.
        """
        if self._current is None:
            raise VerdaxError("Call `reset` before `step`")
        if self.ended.any() and not allow_ended:
            raise VerdaxError("An episode has ended; call `reset` before the next `step`")
        state, observation = self._current
        joint_action = self.task.build_joint_action(state, observation, self.task.validate_action(action))
        stepped, output, outcome = _step_episodes(
            self.task.convert_observation, self.task.env, state, joint_action
        )
        self.task.env.check(stepped.state)

        self._current, self._output = stepped, output
        terminated, truncated = np.array(outcome.terminated), np.array(outcome.truncated)
        self.ended = terminated | truncated
        return np.asarray(outcome.reward, float)[:, self._seats], terminated, truncated

    def observe(self, seat: int = 0) -> tuple[Any, Info]:
        """Return the observation and info of `seat` in every environment, as copies that the caller owns."""
        player = self._seats[seat]
        observation, info = jax.tree.map(lambda leaf: np.asarray(leaf)[:, player].copy(), self._output)
        return observation, info | {"seed": self._seeds.copy()}

    def observe_single(self, seat: int = 0) -> tuple[Any, Info]:
        """Return `observe(seat)` of a batch of one, without the batch axis and with the action mask."""
        observation, info = index_tree(self.observe(seat), 0)
        return observation, self.task.add_action_mask(info | {"seed": int(info["seed"])})

    def render_frames(self) -> tuple[Frame, ...]:
        """Draw the current state of every environment."""
        if self._current is None:
            raise VerdaxError("Call `reset` before `render`")
        batch_axis = self.task.env.batch_axis
        states = jax.tree.map(lambda leaf: np.moveaxis(np.asarray(leaf), batch_axis, 0), self._current.state)
        return tuple(self.task.render_frame(index_tree(states, index)) for index in range(self.size))


def validate_seed(seed: Any) -> int | None:
    """Return `seed` as an unsigned 64-bit `int` or None, or raise `VerdaxError`."""
    return None if seed is None else validate_integer("seed", seed, 0, 2**64 - 1)


def validate_render_mode(render_mode: str | None) -> str | None:
    """Return `render_mode` if it is None or one of RENDER_MODES, or raise `VerdaxError`."""
    if render_mode not in (None, *RENDER_MODES):
        raise VerdaxError(f"render_mode must be 'rgb_array' or None, not {render_mode!r}")
    return render_mode


def _create_zero_state(task: Task, size: int) -> _ObservedState:
    """Return zeros to restart from, so that the first reset needs no separate compilation."""
    state = jax.eval_shape(lambda: task.env.reset(seeds_to_keys(np.zeros((size, 2), np.uint32))))
    shapes = _ObservedState(state, jax.eval_shape(task.env.observe, state))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


@functools.partial(jax.jit, static_argnums=0)
def _restart_episodes(
    convert_observation: Callable[[Environment, Any, Any], AdapterOutput],
    env: Environment,
    current: _ObservedState,
    reset_mask: Bool[Array, " env"],
    seed_words: UInt[Array, "env 2"],
) -> tuple[_ObservedState, AdapterOutput]:
    state, observation = env.restart(
        reset_mask, seeds_to_keys(seed_words), current.state, current.observation
    )
    return _ObservedState(state, observation), convert_observation(env, state, observation)


@functools.partial(jax.jit, static_argnums=0)
def _step_episodes(
    convert_observation: Callable[[Environment, Any, Any], AdapterOutput],
    env: Environment,
    state: Any,
    action: Any,
) -> tuple[_ObservedState, AdapterOutput, Outcome]:
    state, outcome = env.step(state, action)
    observation = env.observe(state)
    return _ObservedState(state, observation), convert_observation(env, state, observation), outcome
