"""Both environments for Gymnasium, single and vector. Importing this module registers them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from verdax.envs.adapters import ENVIRONMENT_IDS, require_extra
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree

with require_extra("gymnasium"):
    import gymnasium
    from gymnasium.vector import AutoresetMode
    from gymnasium.vector.utils import batch_space

    from verdax.envs.adapters.batch import (
        RENDER_MODES,
        EnvMask,
        EpisodeBatch,
        Frame,
        validate_render_mode,
        validate_seed,
    )
    from verdax.envs.adapters.factory import create_single_agent_task
    from verdax.envs.adapters.forking import fork_safe
    from verdax.envs.adapters.spaces import create_action_space, create_observation_space
    from verdax.envs.adapters.task import Info, validate_integer


class SingleEnv(gymnasium.Env):
    """The environment `name` with its `options`, one episode at a time."""

    metadata: dict[str, Any] = {"render_modes": RENDER_MODES}  # noqa: RUF012, as in Gymnasium's base class

    @fork_safe
    def __init__(self, name: str, render_mode: str | None = None, **options: Any) -> None:
        self.render_mode = validate_render_mode(render_mode)
        self.task = create_single_agent_task(name, options)
        self.metadata = self.metadata | {"render_fps": self.task.render_fps}
        self.observation_space = create_observation_space(self.task.get_observation_spec())
        self.action_space = create_action_space(self.task.get_action_spec())
        self._batch = EpisodeBatch(self.task, 1)

    @fork_safe
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        """Start the episode of `seed`, and return its observation and info. `options` apply to it only."""
        _check_reset_options(options, *self.task.reset_options)
        super().reset(seed=validate_seed(seed))
        self._batch.generators = [self.np_random]  # which a user may have replaced
        self._batch.reset([seed], options=options)
        self._np_random = self._batch.generators[0]
        return self._batch.observe_single()

    @fork_safe
    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        """Apply `action`, and return observation, reward, terminated, truncated and info."""
        reward, terminated, truncated = self._batch.step(self._batch.parse_action(action)[None, None])
        observation, info = self._batch.observe_single()
        return observation, reward.item(), terminated.item(), truncated.item(), info

    @fork_safe
    def render(self) -> Any:
        """Return the current state as an RGB `Frame`, or None without a `render_mode`."""
        return self._batch.render_frames()[0] if self.render_mode else None


class VectorEnv(gymnasium.vector.VectorEnv):
    """The episodes of `num_envs` instances of `SingleEnv`, stepped in one compiled call."""

    @fork_safe
    def __init__(
        self,
        name: str,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        self.render_mode = validate_render_mode(render_mode)
        self.num_envs = validate_integer("num_envs", num_envs, 1)
        self.autoreset_mode = _parse_autoreset_mode(autoreset_mode)
        self.task = create_single_agent_task(name, options)
        self.metadata = {
            "autoreset_mode": self.autoreset_mode,
            "render_modes": RENDER_MODES,
            "render_fps": self.task.render_fps,
        }
        self.single_observation_space = create_observation_space(self.task.get_observation_spec())
        self.single_action_space = create_action_space(self.task.get_action_spec())
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._batch = EpisodeBatch(self.task, self.num_envs)
        self._step_counts = np.zeros(self.num_envs, int)
        self._step_limit: float = np.inf
        if max_episode_steps is not None:
            self._step_limit = validate_integer("max_episode_steps", max_episode_steps, 1)

    @fork_safe
    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        """Start new episodes, and return their observations and infos.

        An integer `seed` expands to `seed`, `seed + 1`, and so on. `options["reset_mask"]` selects a subset.
        The other `options` apply to these episodes only, and not to those that start automatically.
        """
        _check_reset_options(options, "reset_mask", *self.task.reset_options)
        options = dict(options or {})
        reset_mask = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, bool)))
        if reset_mask.dtype != bool or reset_mask.shape != (self.num_envs,):
            raise VerdaxError(f"reset_mask must be {self.num_envs} booleans, not {reset_mask!r}")
        if isinstance(seed, Sequence | np.ndarray):
            if len(seed) != self.num_envs:
                raise VerdaxError(f"seed must have length num_envs ({self.num_envs}), not {len(seed)}")
            seeds = list(seed)
        else:
            first_seed = validate_seed(seed)
            super().reset(seed=first_seed)
            seeds = [None if first_seed is None else first_seed + index for index in range(self.num_envs)]
        self._restart_episodes(reset_mask, seeds, options)
        observation, info = self._batch.observe()
        return observation, _add_presence_masks(info, reset_mask)

    @fork_safe
    def step(self, actions: Any) -> tuple[Any, Float[np.ndarray, " env"], EnvMask, EnvMask, Info]:
        """Apply `actions`, and return batched observation, reward, terminated, truncated and info."""
        # Under NEXT_STEP, episodes that ended on the previous step are stepped, masked and then restarted.
        needs_reset = self._batch.ended
        action = self._batch.parse_action(actions, self.num_envs)[:, None]
        reward, terminated, truncated = self._batch.step(
            action, allow_ended=self.autoreset_mode == AutoresetMode.NEXT_STEP
        )
        self._step_counts += 1
        reward = np.where(needs_reset, 0.0, reward[:, 0])
        terminated &= ~needs_reset
        truncated = (truncated | (self._step_counts >= self._step_limit)) & ~terminated & ~needs_reset
        ended = terminated | truncated
        self._batch.ended = ended

        final_info: Info = {}
        if needs_reset.any():
            self._restart_episodes(needs_reset)
        elif self.autoreset_mode == AutoresetMode.SAME_STEP and ended.any():
            final_info = self._create_final_info(ended)
            self._restart_episodes(ended)
        observation, info = self._batch.observe()
        info = _add_presence_masks(info, np.ones_like(ended)) | final_info
        return observation, reward, terminated, truncated, info

    @fork_safe
    def render(self) -> tuple[Frame, ...] | None:
        """Return each environment's current state as an RGB image, or None without a `render_mode`."""
        return self._batch.render_frames() if self.render_mode else None

    def _restart_episodes(
        self,
        reset_mask: EnvMask,
        seeds: Sequence[int | None] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._batch.reset(seeds, reset_mask, options)
        self._step_counts[reset_mask] = 0

    def _create_final_info(self, ended: EnvMask) -> Info:
        observation, info = self._batch.observe()
        final_observations = np.full(self.num_envs, None, object)
        for index in np.flatnonzero(ended).tolist():
            # A view would keep the whole batch in memory.
            final_observations[index] = jax.tree.map(np.copy, index_tree(observation, index))
        final_info = {"final_obs": final_observations, "final_info": _add_presence_masks(info, ended)}
        return _add_presence_masks(final_info, ended)


def _parse_autoreset_mode(mode: AutoresetMode | str) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        choices = ", ".join(choice.value for choice in AutoresetMode)
        raise VerdaxError(f"There is no autoreset_mode {mode!r}; choose from {choices}") from None


def _check_reset_options(options: Mapping[str, Any] | None, *known_names: str) -> None:
    for name in options or {}:
        if name not in known_names:
            choices = f"choose from {', '.join(known_names)}, or " if known_names else ""
            raise VerdaxError(f"`reset` has no option {name!r}; {choices}pass it to `make`")


def _add_presence_masks(info: Info, is_present: EnvMask) -> Info:
    """Add `_key` for each `key` of `info`: Gymnasium's mask of the environments that have a value."""
    return info | {f"_{key}": is_present.copy() for key in info}


for _name, _id in ENVIRONMENT_IDS.items():
    gymnasium.register(
        _id, f"{__name__}:SingleEnv", vector_entry_point=f"{__name__}:VectorEnv", kwargs={"name": _name}
    )
