"""Both environments for gymnax, and so for PureJaxRL-style loops. Importing this module registers them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.custom_batching import custom_vmap
from jaxtyping import Bool, Float, Int, Key

from verdax.envs.adapters import ENVIRONMENT_IDS, require_extra
from verdax.envs.adapters.factory import create_single_agent_task
from verdax.envs.adapters.task import Info, Task
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.keys import to_typed_key
from verdax.envs.common.trees import index_tree
from verdax.envs.contract import Environment, restart_in_groups
from verdax.envs.hummingbird.env import Hummingbird
from verdax.envs.kaggriculture.env import Kaggriculture
from verdax.envs.specs import ArraySpec, concatenate_specs
from verdax.envs.wrappers import NO_STEP_LIMIT

with require_extra("gymnax"):
    import gymnax
    from gymnax.environments import environment, spaces


@struct.dataclass
class GymnaxParams(environment.EnvParams):
    """gymnax's step limit and the Verdax environment, whose numeric fields are traced."""

    env: Environment = struct.field(kw_only=True)


@struct.dataclass
class GymnaxState(environment.EnvState):
    """gymnax's step count and the state of the Verdax environment."""

    episode: Any


class GymnaxEnv(environment.Environment):
    """`env`, a name with the `options` of the Gymnasium adapter or a single-player `Environment`.

    With `flatten`, the observation is one vector, which gymnax's `FlattenObservationWrapper` requires.
    """

    def __init__(self, env: str | Environment, flatten: bool = False, **options: Any) -> None:
        if not isinstance(env, Environment):
            self.task = create_single_agent_task(env, options)
        elif options or env.players != 1:
            raise VerdaxError(
                f"An Environment must have 1 player and no options, not {env.players} and {list(options)}"
            )
        else:
            self.task = Task(env, jnp.arange(1))
        self._name = ENVIRONMENT_IDS[env] if isinstance(env, str) else type(env).__name__
        self._flatten = flatten
        self._action_spec = self.task.get_action_spec()
        self._observation_spec = self.task.get_observation_spec()
        if flatten:
            self._observation_spec = concatenate_specs(*jax.tree.leaves(self._observation_spec))
        self._default_params = _create_params(self.task.env)

    @property
    def name(self) -> str:
        """The registered id, or the name of the environment's class."""
        return self._name

    @property
    def default_params(self) -> GymnaxParams:
        """The parameters that the constructor's arguments specify."""
        return self._default_params

    @property
    def num_actions(self) -> int:
        """The number of values in an action."""
        return sum(spec.minimum.size for spec in jax.tree.leaves(self._action_spec))

    def observation_space(self, params: GymnaxParams | None = None) -> spaces.Space:
        """Return the space of observations under the default parameters."""
        return _create_space(self._observation_spec)

    def action_space(self, params: GymnaxParams | None = None) -> spaces.Space:
        """Return the space of actions. `step` clips an action to it."""
        return _create_space(self._action_spec)

    def reset_env(self, key: Key[Array, ""], params: GymnaxParams) -> tuple[Any, GymnaxState]:
        """Return the first observation and the state of the episode of `key`."""
        state = GymnaxState(jnp.int32(0), params.env.reset(to_typed_key(key)))
        return self.get_obs(state, params), state

    def get_obs(self, state: GymnaxState, params: GymnaxParams | None = None, key: Any = None) -> Any:
        """Return the observation of `state`."""
        env = (params or self.default_params).env
        return self._convert_observation(env, state.episode, env.observe(state.episode))[0]

    @functools.partial(jax.jit, static_argnames="self")
    def step(
        self, key: Key[Array, ""], state: GymnaxState, action: Any, params: GymnaxParams | None = None
    ) -> tuple[Any, GymnaxState, Float[Array, ""], Bool[Array, ""], Bool[Array, ""], Info]:
        """Apply `action`, and if the episode ends start the next from `key`.

        Returns observation, state, reward, terminated, truncated and info, as gymnax's own `step` does. That
        one computes a reset on every call, and this one only for the episodes that end, under `vmap` too.
        """
        params = params or self.default_params
        env, seat = params.env, self.task.seats[0]
        episode, outcome = env.step(state.episode, self._build_joint_action(env, state.episode, action))
        time, terminated = state.time + 1, outcome.terminated
        truncated = (outcome.truncated | (time >= params.max_steps_in_episode)) & ~terminated
        ended = terminated | truncated

        native_observation = env.observe(episode)
        final_observation, _ = self._convert_observation(env, episode, native_observation)
        episode, native_observation = _restart_episodes(
            env, ended, to_typed_key(key), episode, native_observation
        )
        observation, info = self._convert_observation(env, episode, native_observation)
        info |= {
            "score": outcome.score[seat],
            "discount": 1 - terminated.astype(jnp.float32),
            "terminated": terminated,
            "truncated": truncated,
            "final_observation": final_observation,
        }
        state = GymnaxState(jnp.where(ended, 0, time), episode)
        return observation, state, outcome.reward[seat], terminated, truncated, info

    def check(self, state: GymnaxState) -> None:
        """Raise `VerdaxError` if an episode in `state` has exceeded a limit. Call it outside `jit`."""
        self.task.env.check(state.episode)

    def _convert_observation(self, env: Environment, episode: Any, observation: Any) -> tuple[Any, Info]:
        output = self.task.convert_observation(env, *_add_batch_axis(env, episode, observation))
        observation, info = index_tree(output, (0, self.task.seats[0]))
        if self._flatten:
            observation = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(observation)])
        return observation, info

    def _build_joint_action(self, env: Environment, episode: Any, action: Any) -> Any:
        def clip_to_spec(spec: ArraySpec, values: Any) -> Array:
            values = jnp.asarray(values)
            if values.shape != spec.shape:
                raise VerdaxError(f"action must have shape {spec.shape}, not {values.shape}")
            return values.clip(spec.minimum, spec.maximum).astype(spec.dtype)[None, None]

        action = jax.tree.map(clip_to_spec, self._action_spec, action)
        # Only the farm's opponent reads this observation; otherwise XLA removes it.
        inputs = _add_batch_axis(env, episode, env.observe(episode))
        return index_tree(self.task.replace(env=env).build_joint_action(*inputs, action), 0)


class _IntegerBox(spaces.Box):
    """gymnax has no `MultiDiscrete`, and its `Box` never samples an integer upper bound."""

    def sample(self, key: Key[Array, ""]) -> Int[Array, "..."]:
        exclusive_high = self.high + (self.high < np.iinfo(self.dtype).max)
        return jax.random.randint(key, self.shape, self.low, exclusive_high, self.dtype)


def _create_space(spec: Any) -> spaces.Space:
    if isinstance(spec, ArraySpec):
        box_type = _IntegerBox if np.issubdtype(spec.dtype, np.integer) else spaces.Box
        return box_type(spec.minimum, spec.maximum, spec.shape, spec.dtype)
    if isinstance(spec, tuple | list):
        return spaces.Tuple([_create_space(child) for child in spec])
    children = spec if isinstance(spec, dict) else vars(spec)
    return spaces.Dict({name: _create_space(child) for name, child in children.items()})


def _create_params(env: Environment) -> GymnaxParams:
    if isinstance(env, Hummingbird):  # the limit moves, so that `max_steps_in_episode` can also raise it
        return GymnaxParams(env.max_decisions, env=env.replace(max_decisions=NO_STEP_LIMIT))
    return GymnaxParams(
        int(env.rules.last_step) if isinstance(env, Kaggriculture) else NO_STEP_LIMIT, env=env
    )


def _add_batch_axis(env: Environment, episode: Any, observation: Any) -> tuple[Any, Any]:
    episode = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, env.batch_axis), episode)
    return episode, index_tree(observation, None)


def _restart_episodes(env: Environment, *arguments: Any) -> tuple[Any, Any]:
    """`env.restart(*arguments)` for one episode. An override is responsible for its own cost under `vmap`."""
    if type(env).restart is Environment.restart:
        return _restart_with_vmap_rule(env, *arguments)
    return env.restart(*arguments)


_restart_with_vmap_rule = custom_vmap(lambda env, *arguments: env.restart(*arguments))


@_restart_with_vmap_rule.def_vmap
def _restart_under_vmap(
    axis_size: int, in_batched: list[Any], env: Environment, *arguments: Any
) -> tuple[Any, Any]:
    """Treat the mapped axis as a batch. A plain `vmap` would reset every episode whenever one ends."""
    env_batched, *arguments_batched = in_batched
    env_leaves, env_structure = jax.tree.flatten(env)
    is_batched = jax.tree.leaves(env_batched)

    def start_episode(index: Int[Array, ""], final_state: Any, key: Key[Array, ""]) -> tuple[Any, Any]:
        leaves = zip(env_leaves, is_batched, strict=True)
        own_env = jax.tree.unflatten(
            env_structure, [leaf[index] if batched else leaf for leaf, batched in leaves]
        )
        initial_state = own_env.reset_after(final_state, key)
        return initial_state, own_env.observe(initial_state)

    batches = jax.tree.map(
        lambda leaf, batched: leaf if batched else jax.lax.broadcast(leaf, (axis_size,)),
        list(arguments),
        arguments_batched,
    )
    results = restart_in_groups(jax.vmap(start_episode), *batches)
    return results, jax.tree.map(lambda _: True, results)


for _name, _id in ENVIRONMENT_IDS.items():
    if _id not in gymnax.registered_envs:  # a reload of this module must not raise
        gymnax.register(_id, functools.partial(GymnaxEnv, _name))
