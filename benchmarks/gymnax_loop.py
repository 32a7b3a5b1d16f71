"""The gymnax adapter's cost beside `AutoReset`, and a PureJaxRL-style PPO that trains the bird through it.

The PPO knows only gymnax's interface: one environment under `vmap`, with gymnax's own wrappers.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import distrax
import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
import tyro
from flax.training.train_state import TrainState
from gymnax.environments.environment import Environment
from gymnax.wrappers import FlattenObservationWrapper, LegacyStepAPIWrapper, LogWrapper

from verdax.envs import AutoReset, make
from verdax.envs.adapters.gymnax import GymnaxEnv

ENV_COUNT = 256
ROLLOUT_LENGTH = 32
MINIBATCH_COUNT = 8
EPOCH_COUNT = 2
DISCOUNT = 0.99
GAE_LAMBDA = 0.9
CLIP_RANGE = 0.2
EPISODE_LENGTH = 1000
TIMED_STEP_COUNT = 100
REPEAT_COUNT = 5


class Transition(NamedTuple):
    """One step of every environment."""

    observation: jax.Array
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    reward: jax.Array
    done: jax.Array


class ActorCritic(nn.Module):
    """Two layers of 64 each for a Gaussian actor and for a critic, on the raw observation."""

    action_size: int

    @nn.compact
    def __call__(self, observation: jax.Array) -> tuple[distrax.Distribution, jax.Array]:
        def apply_mlp(output_size: int, output_scale: float) -> jax.Array:
            hidden = observation
            for _ in range(2):
                hidden = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.orthogonal(2**0.5))(hidden))
            return nn.Dense(output_size, kernel_init=nn.initializers.orthogonal(output_scale))(hidden)

        log_std = self.param("log_std", nn.initializers.constant(-1.0), (self.action_size,))
        policy = distrax.MultivariateNormalDiag(apply_mlp(self.action_size, 0.01), jnp.exp(log_std))
        return policy, apply_mlp(1, 1.0)[..., 0]


class ResetEveryStep(GymnaxEnv):
    """gymnax's own `step`, which computes a reset on every call and selects it if the episode ends."""

    step = Environment.step

    def step_env(self, key: jax.Array, state: Any, action: jax.Array, params: Any) -> tuple[Any, ...]:
        """Step without a reset, as gymnax's `step` requires."""
        episode, outcome = params.env.step(state.episode, action[None])
        state = state.replace(time=state.time + 1, episode=episode)
        return self.get_obs(state, params), state, outcome.reward[0], outcome.terminated, {}


def wrap_environment(env: Environment) -> Any:
    """Apply PureJaxRL's wrappers to `env`. The outermost gives the five results that its loops unpack."""
    return LegacyStepAPIWrapper(LogWrapper(FlattenObservationWrapper(env)))


def train_policy(env: Any, params: Any, update_count: int, key: jax.Array) -> dict[str, jax.Array]:
    """Run `update_count` PPO updates on the gymnax `env`, and return each step's episode statistics."""
    network = ActorCritic(env.action_space(params).shape[0])

    def step_envs(carry: Any, key: jax.Array) -> tuple[Any, Any]:
        train_state, env_state, observation = carry
        action_key, step_key = jax.random.split(key)
        policy, value = network.apply(train_state.params, observation)
        action, log_prob = policy.sample_and_log_prob(seed=action_key)
        next_observation, env_state, reward, done, info = jax.vmap(env.step, in_axes=(0, 0, 0, None))(
            jax.random.split(step_key, ENV_COUNT), env_state, action, params
        )
        logged = {name: info[name] for name in ("returned_episode", "returned_episode_returns", "score")}
        transition = Transition(observation, action, log_prob, value, reward, done)
        return (train_state, env_state, next_observation), (transition, logged)

    def accumulate_advantage(carry: Any, transition: Transition) -> tuple[Any, jax.Array]:
        advantage, next_value = carry
        discount = DISCOUNT * (1 - transition.done)
        advantage = transition.reward + discount * (next_value + GAE_LAMBDA * advantage) - transition.value
        return (advantage, transition.value), advantage

    def compute_loss(weights: Any, batch: Transition, advantages: jax.Array) -> jax.Array:
        policy, value = network.apply(weights, batch.observation)
        value_loss = optax.l2_loss(value, batch.value + advantages).mean()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratio = jnp.exp(policy.log_prob(batch.action) - batch.log_prob)
        objective = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP_RANGE, 1 + CLIP_RANGE) * advantages)
        return 0.5 * value_loss - objective.mean()

    def update(carry: Any, key: jax.Array) -> tuple[Any, Any]:
        rollout_key, shuffle_key = jax.random.split(key)
        carry, (rollout, logged) = jax.lax.scan(
            step_envs, carry, jax.random.split(rollout_key, ROLLOUT_LENGTH)
        )
        train_state, env_state, observation = carry
        _, last_value = network.apply(train_state.params, observation)
        _, advantages = jax.lax.scan(
            accumulate_advantage, (0 * last_value, last_value), rollout, reverse=True
        )
        samples = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), (rollout, advantages))

        def apply_minibatch(train_state: TrainState, indices: jax.Array) -> tuple[TrainState, None]:
            batch = jax.tree.map(lambda leaf: leaf[indices], samples)
            return train_state.apply_gradients(grads=jax.grad(compute_loss)(train_state.params, *batch)), None

        epochs = jnp.tile(jnp.arange(advantages.size), (EPOCH_COUNT, 1))
        indices = jax.random.permutation(shuffle_key, epochs, axis=1, independent=True)
        train_state, _ = jax.lax.scan(
            apply_minibatch, train_state, indices.reshape(EPOCH_COUNT * MINIBATCH_COUNT, -1)
        )
        return (train_state, env_state, observation), logged

    weights_key, reset_key, update_key = jax.random.split(key, 3)
    learning_rate = optax.linear_schedule(2e-3, 0, update_count * EPOCH_COUNT * MINIBATCH_COUNT)
    train_state = TrainState.create(
        apply_fn=network.apply,
        params=network.init(weights_key, jnp.zeros(env.observation_space(params).shape)),
        tx=optax.chain(optax.clip_by_global_norm(0.5), optax.adam(learning_rate, eps=1e-5)),
    )
    observation, env_state = jax.vmap(env.reset, in_axes=(0, None))(
        jax.random.split(reset_key, ENV_COUNT), params
    )
    _, logged = jax.lax.scan(
        update, (train_state, env_state, observation), jax.random.split(update_key, update_count)
    )
    return logged


def create_rollout(step: Callable[..., tuple[Any, jax.Array]], state: Any) -> Callable[[], Any]:
    """Return a compiled rollout of `step(keys, state, action)` from `state`, with uniform actions."""

    def step_batch(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        action = jax.random.uniform(key, (ENV_COUNT, 5), minval=-1, maxval=1)
        return step(jax.random.split(key, ENV_COUNT), state, action)

    keys = jax.random.split(jax.random.key(1), TIMED_STEP_COUNT)
    rollout = functools.partial(jax.jit(lambda state: jax.lax.scan(step_batch, state, keys)), state)
    jax.block_until_ready(rollout())
    return rollout


def compare_step_costs() -> None:
    """Print the CPU time of each way to step the bird. Episode ends are staggered, as in a long run."""
    keys = jax.random.split(jax.random.key(0), ENV_COUNT)
    steps_left = 1 + jnp.arange(ENV_COUNT) * EPISODE_LENGTH // ENV_COUNT
    native_env = AutoReset(make("hummingbird"))
    episodes = native_env.reset(keys, steps_left)

    def step_native(keys: jax.Array, episodes: Any, action: jax.Array) -> tuple[Any, jax.Array]:
        episodes, transition = native_env.step(episodes, action[:, None])
        return episodes, transition.observation

    def create_gymnax_rollout(env: Any) -> Callable[[], Any]:
        def step_gymnax(keys: jax.Array, state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
            observation, state, *_ = jax.vmap(env.step, (0, 0, 0, None))(
                keys, state, action, env.default_params
            )
            return state, observation

        _, shapes = jax.eval_shape(jax.vmap(env.reset), keys)
        state = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        env_state = state.env_state.replace(time=EPISODE_LENGTH - steps_left, episode=episodes.state)
        return create_rollout(step_gymnax, state.replace(env_state=env_state))

    rollouts = {
        "AutoReset": create_rollout(step_native, episodes),
        "gymnax adapter": create_gymnax_rollout(wrap_environment(GymnaxEnv("hummingbird"))),
        "reset on every step": create_gymnax_rollout(wrap_environment(ResetEveryStep("hummingbird"))),
    }
    seconds: dict[str, list[float]] = {name: [] for name in rollouts}
    for _ in range(REPEAT_COUNT):  # interleaved, so that a change of load affects all alike
        for name, rollout in rollouts.items():
            start = time.process_time()
            jax.block_until_ready(rollout())
            seconds[name].append(time.process_time() - start)
    for name, timings in seconds.items():
        ratios = [value / native for value, native in zip(timings, seconds["AutoReset"], strict=True)]
        print(
            f"{name}: {ENV_COUNT * TIMED_STEP_COUNT / statistics.median(timings):,.0f} steps per CPU second, "
            f"{statistics.median(ratios):.2f} times AutoReset ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def main(
    steps: int = 1_638_400,
    near_flower_starts: float = 1.0,
    max_decisions: int = 64,
    seed: int = 0,
    compare_costs: bool = True,
) -> None:
    """Compare the costs of a step, then train for `steps` steps from `seed` and print the episodes' means.

    The default episodes are short and start at a flower, so that a plain network learns to feed in minutes.
    """
    if compare_costs:
        compare_step_costs()
    update_count = steps // (ENV_COUNT * ROLLOUT_LENGTH)
    if not update_count:
        return
    env, params = gymnax.make(
        "verdax/Hummingbird-v0", near_flower_starts=near_flower_starts, max_decisions=max_decisions
    )
    train = jax.jit(functools.partial(train_policy, wrap_environment(env), params, update_count))
    logged = jax.device_get(train(jax.random.PRNGKey(seed)))
    has_ended, returns, scores = (
        logged[name].reshape(-1, ENV_COUNT)
        for name in ("returned_episode", "returned_episode_returns", "score")
    )
    window_length = max_decisions * max(len(has_ended) // (10 * max_decisions), 1)
    for end in range(window_length, len(has_ended) + 1, window_length):
        window = slice(end - window_length, end)
        mean_return, mean_score = (values[window][has_ended[window]].mean() for values in (returns, scores))
        print(f"Step {end * ENV_COUNT:,}: return {mean_return:.2f}, flowers {mean_score:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
