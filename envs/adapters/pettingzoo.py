"""The farm and the flock for PettingZoo's parallel API. Importing this module registers them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from verdax.envs.adapters import ENVIRONMENT_IDS, require_extra
from verdax.envs.common.errors import VerdaxError

with require_extra("pettingzoo"):
    import pettingzoo
    from gymnasium import spaces

    from verdax.envs.adapters.batch import RENDER_MODES, EpisodeBatch, Frame, validate_render_mode
    from verdax.envs.adapters.factory import create_multi_agent_task
    from verdax.envs.adapters.forking import fork_safe
    from verdax.envs.adapters.spaces import create_action_space, create_observation_space
    from verdax.envs.adapters.task import Info

_DEFAULT_OPTIONS = {"hummingbird": {"birds": 2}}


class ParallelEnv(pettingzoo.ParallelEnv):
    """The environment `name` with its `options`, one episode at a time. The caller controls every player."""

    @fork_safe
    def __init__(self, name: str = "kaggriculture", render_mode: str | None = None, **options: Any) -> None:
        self.render_mode = validate_render_mode(render_mode)
        self.task = create_multi_agent_task(name, _DEFAULT_OPTIONS.get(name, {}) | options)
        self.metadata = {
            "name": f"{name}_v0",
            "render_modes": RENDER_MODES,
            "render_fps": self.task.render_fps,
            "is_parallelizable": True,
        }
        self.possible_agents = [f"{self.task.agent_prefix}_{seat}" for seat in range(self.task.env.players)]
        self.agents: list[str] = []
        observation_spec, action_spec = self.task.get_observation_spec(), self.task.get_action_spec()
        self.observation_spaces = {
            agent: create_observation_space(observation_spec) for agent in self.possible_agents
        }
        self.action_spaces = {agent: create_action_space(action_spec) for agent in self.possible_agents}
        self._batch = EpisodeBatch(self.task, 1)

    def observation_space(self, agent: str) -> spaces.Space:
        """Return the observation space of `agent`."""
        return self.observation_spaces[self._validate_agent_id(agent)]

    def action_space(self, agent: str) -> spaces.Space:
        """Return the action space of `agent`."""
        return self.action_spaces[self._validate_agent_id(agent)]

    @fork_safe
    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Info]]:
        """Start the episode of `seed`. Unknown `options` are ignored, as PettingZoo's API test requires."""
        known_options = {
            name: value for name, value in (options or {}).items() if name in self.task.reset_options
        }
        self._batch.reset([seed], options=known_options)
        self.agents = list(self.possible_agents)
        return self._observe_agents()

    @fork_safe
    def step(
        self, actions: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, float], dict[str, bool], dict[str, bool], dict[str, Info]]:
        """Apply each agent's entry of `actions`, and return the five results of a step by agent."""
        if not self.agents:
            raise VerdaxError("No episode is in progress; call `reset` before `step`")
        if not isinstance(actions, Mapping) or set(actions) != set(self.possible_agents):
            raise VerdaxError(f"actions must be a dict with one action for each of {', '.join(self.agents)}")
        joint_action = np.stack([self._batch.parse_action(actions[agent]) for agent in self.possible_agents])
        reward, terminated, truncated = self._batch.step(joint_action[None])
        if self._batch.ended.item():
            self.agents = []
        observations, infos = self._observe_agents()
        return (
            observations,
            dict(zip(self.possible_agents, reward[0].tolist(), strict=True)),
            dict.fromkeys(self.possible_agents, terminated.item()),
            dict.fromkeys(self.possible_agents, truncated.item()),
            infos,
        )

    @fork_safe
    def render(self) -> Frame | None:
        """Return the current state as an RGB image, or None without a `render_mode`."""
        return self._batch.render_frames()[0] if self.render_mode else None

    def _observe_agents(self) -> tuple[dict[str, Any], dict[str, Info]]:
        observations, infos = {}, {}
        for seat, agent in enumerate(self.possible_agents):
            observations[agent], infos[agent] = self._batch.observe_single(seat)
        return observations, infos

    def _validate_agent_id(self, agent: str) -> str:
        if agent not in self.possible_agents:
            raise VerdaxError(f"There is no agent {agent!r}; choose from {', '.join(self.possible_agents)}")
        return agent


parallel_env = ParallelEnv  # PettingZoo's conventional name for the constructor

if hasattr(pettingzoo, "register"):  # older releases have no registry
    for _name, _id in ENVIRONMENT_IDS.items():
        pettingzoo.register("parallel", _id, f"{__name__}:ParallelEnv", kwargs={"name": _name})
