"""The policy interface, which is independent of the environment and of the structure of its actions.

An action is built from named *heads*. A policy passes each head's distribution to a `Chooser`, which returns
a *choice*. Each element of a distribution's batch is one *component* of the action, with a log-probability of
its own. `decide` runs a policy for one turn.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Key

Weights = Any  # a policy's Flax variables
Choices = dict[str, Array]  # by head name
Carry = TypeVar("Carry")

MASKED_LOGIT = -1e9  # the logit of a category that an action mask excludes

# The only parameter names that the learners interpret.
CRITIC_NAME = "critic"  # the submodule to which `critic_boost` and `transfer_weights` apply
KERNEL_NAME = "kernel"  # Flax's name for a layer's weight matrix; `Cloner` trains names ending in it by Muon


class Categorical(distrax.Categorical):
    """A categorical distribution that draws one random number per sample; distrax draws one per category."""

    def __init__(
        self, logits: Float[Array, "*batch category"] | None = None, *arguments: Any, **options: Any
    ):
        super().__init__(logits, *arguments, **options)
        # Unnormalised logits, which suffice for an argmax.
        self.scores = self.logits if logits is None else jnp.asarray(logits)

    def log_prob(self, value: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Return the log-probability of the category `value`, or -inf if it is out of range."""
        is_chosen = jnp.expand_dims(value, -1) == jnp.arange(self.num_categories)
        log_prob = jnp.where(is_chosen, self.scores, 0).sum(axis=-1) - jax.nn.logsumexp(self.scores, axis=-1)
        return jnp.where((value >= 0) & (value < self.num_categories), log_prob, -jnp.inf)

    def _sample_n(self, key: Key[Array, ""], n: int) -> Int[Array, "n *batch"]:
        """Sample by inverting the cumulative distribution."""
        probs = self.probs
        lower_bounds = probs.cumsum(axis=-1) - probs
        is_reached = lower_bounds <= jax.random.uniform(key, (n, *probs.shape[:-1], 1), probs.dtype)
        # Rounding in the cumulative sum must never select a masked category.
        return jnp.where(is_reached & (probs > 0), jnp.arange(self.num_categories), 0).max(axis=-1)


class HeadOutput(NamedTuple):
    """One head's choice and statistics. `log_prob` and `entropy` are 0 for inactive components."""

    choice: Array
    mode: Array  # the most probable choice
    is_active: Bool[Array, "*component"]  # whether the component affects the action
    log_prob: Float[Array, "*component"]
    entropy: Float[Array, "*component"]


class Chooser:
    """Makes a policy's choices one head at a time, so that a head can depend on earlier choices.

    It replays the `recorded` choices if they are given, else samples with `key` if that is given, and else
    takes each distribution's mode. The results accumulate in `heads`.
    """

    def __init__(self, key: Key[Array, ""] | None = None, recorded: Choices | None = None) -> None:
        self._key = key
        self._recorded = recorded
        self.heads: dict[str, HeadOutput] = {}

    def __call__(
        self, name: str, distribution: distrax.Distribution, is_active: Bool[Array, "..."] | bool = True
    ) -> Array:
        """Return the choice of the head `name` from `distribution`.

        Each element of the distribution's batch is a component. `is_active` broadcasts to that batch, and
        inactive components contribute no log-probability or entropy.
        """
        if self._recorded is not None:
            choice = self._recorded[name]
        elif self._key is not None:
            choice = distribution.sample(seed=jax.random.fold_in(self._key, len(self.heads)))
        else:
            choice = distribution.mode()
        self.heads[name] = _evaluate_choice(distribution, choice, is_active)
        return choice

    def in_turn(
        self,
        names: Sequence[str],
        choose_row: Callable[[Carry, Any, "Chooser"], Any],
        apply_choices: Callable[[Carry, Any, Choices], tuple[Carry, Any]],
        carry: Carry,
        rows: Any,
    ) -> tuple[Carry, Any]:
        """Make autoregressive choices, where each row's distributions depend on earlier rows' choices.

        Args:
            names: The heads that `choose_row` chooses. In `heads`, each gets a leading row axis.
            choose_row: `(carry, row, choose)`; calls `choose` once for each of `names`.
            apply_choices: `(carry, row, choices) -> (next_carry, output)`. It must not use the weights, so
                that recorded choices can be evaluated for all rows in parallel.
            carry: The initial carry.
            rows: A pytree of arrays with a leading row axis.

        Returns:
            The final carry and the stacked outputs, as from a `lax.scan` over `apply_choices`.
        """
        if self._recorded is None:
            return self._choose_rows(choose_row, apply_choices, carry, rows)

        def replay_row(carry: Carry, inputs: tuple[Any, Choices]) -> tuple[Carry, Any]:
            row, choices = inputs
            next_carry, output = apply_choices(carry, row, choices)
            return next_carry, (carry, output)

        def evaluate_row(carry: Carry, row: Any, recorded: Choices) -> dict[str, HeadOutput]:
            choose = Chooser(recorded=recorded)
            choose_row(carry, row, choose)
            return choose.heads

        recorded = {name: self._recorded[name] for name in names}
        carry, (row_carries, outputs) = scan_rows(replay_row, carry, (rows, recorded))
        self.heads |= jax.vmap(evaluate_row)(row_carries, rows, recorded)
        return carry, outputs

    def _choose_rows(
        self,
        choose_row: Callable[[Carry, Any, "Chooser"], Any],
        apply_choices: Callable[[Carry, Any, Choices], tuple[Carry, Any]],
        carry: Carry,
        rows: Any,
    ) -> tuple[Carry, Any]:
        """Implement `in_turn` for new choices.

        The loop contains only what depends on earlier rows: the noise is drawn before it, and the
        log-probabilities are computed after it.
        """

        def step(carry: Carry, inputs: tuple[Any, Array | None, dict[str, Array]]) -> tuple[Carry, Any]:
            row, key, noise = inputs
            choose = _RowChooser(key, noise)
            choose_row(carry, row, choose)
            next_carry, output = apply_choices(carry, row, _get_choices(choose.heads | choose.draws))
            return next_carry, (choose.heads, choose.draws, output)

        def get_first_draws(first_row: Any) -> dict[str, _Draw]:
            _, (_, draws, _) = step(carry, (first_row, None, {}))
            return draws

        row_keys, noise = None, {}
        if self._key is not None:
            row_count = len(jax.tree.leaves(rows)[0])
            noise_key, key = jax.random.split(jax.random.fold_in(self._key, len(self.heads)))
            row_keys = jax.random.split(key, row_count)
            first_row = jax.tree.map(lambda leaf: leaf[0], rows)
            draws = jax.eval_shape(lambda: get_first_draws(first_row))
            score_shapes = {name: draw.scores.shape for name, draw in draws.items()}
            noise = _draw_gumbel_noise(noise_key, row_count, score_shapes)
        final_carry, (heads, draws, outputs) = scan_rows(step, carry, (rows, row_keys, noise))
        for name, draw in draws.items():
            heads[name] = _evaluate_choice(Categorical(draw.scores), draw.choice, draw.is_active)
        self.heads |= heads
        return final_carry, outputs


class Policy(nn.Module):
    """An actor-critic network for one player's unbatched observation.

    Subclasses implement `__call__`. A recurrent policy also implements `blank_memory` and `remember`, and
    takes the memory as a third argument of `__call__`. A policy to be cloned implements `imitate`.
    """

    def __call__(self, observation: Any, choose: Chooser) -> tuple[Any, Float[Array, ""]]:
        """Return the environment's action, built from calls of `choose`, and the value of `observation`."""
        raise NotImplementedError

    @nn.nowrap
    def blank_memory(self) -> Float[Array, " memory"] | None:
        """Return the memory at the start of an episode, or None if the policy is not recurrent."""
        return None

    def remember(self, memory: Float[Array, " memory"], observation: Any, action: Any) -> Array:
        """Return the memory that follows `memory` after taking `action` at `observation`."""
        raise NotImplementedError

    @nn.nowrap
    def imitate(self, observation: Any, target: Any) -> Choices:
        """Return the choices that come closest to a teacher's `target` action at `observation`."""
        raise NotImplementedError

    @nn.nowrap
    def get_max_microbatch_size(self) -> int:
        """Return the most samples that one device should differentiate at once: the default of `at_once`."""
        return sys.maxsize

    @nn.nowrap
    def cast_weights(self, weights: Weights) -> Weights:
        """Return `weights` in the layers' compute dtype. Learners call this outside their step loops."""
        return weights


class Decision(NamedTuple):
    """A policy's outputs for one turn. Components are ordered by the sorted names of their heads."""

    action: Any
    value: Float[Array, "*batch"]
    heads: dict[str, HeadOutput]
    memory: Float[Array, "*batch memory"] | None = None  # for the next turn, if the policy is recurrent

    @property
    def choices(self) -> Choices:
        """Each head's choice, in the form that `decide` accepts as `recorded`."""
        return _get_choices(self.heads)

    @property
    def log_probs(self) -> Float[Array, "*batch component"]:
        """The log-probability of each component's choice."""
        return self._concatenate_components({name: head.log_prob for name, head in self.heads.items()})

    @property
    def entropies(self) -> Float[Array, "*batch component"]:
        """The entropy of each component's distribution."""
        return self._concatenate_components({name: head.entropy for name, head in self.heads.items()})

    def get_component_mask(self, head_names: Sequence[str]) -> Bool[np.ndarray, " component"]:
        """Return which components belong to the heads in `head_names`."""
        names = sorted(self.heads)
        component_counts = [self.heads[name].log_prob.size // self.value.size for name in names]
        return np.repeat([name in head_names for name in names], component_counts)

    def _concatenate_components(self, arrays: Mapping[str, Array]) -> Float[Array, "*batch component"]:
        flattened = [arrays[name].reshape(*self.value.shape, -1) for name in sorted(arrays)]
        return jnp.concatenate(flattened, axis=-1)


def decide(
    policy: Policy,
    weights: Weights,
    observation: Any,
    key: Key[Array, ""] | None = None,
    recorded: Choices | None = None,
    memory: Float[Array, " memory"] | None = None,
) -> Decision:
    """Run `policy` with `weights` on one player's unbatched `observation`.

    Args:
        key: If given, the choices are sampled. Otherwise each is its distribution's mode.
        recorded: If given, these choices are evaluated instead.
        memory: The previous turn's `Decision.memory`, or None on the first turn.

    Returns:
        The action, the value, each head's output and the next memory.
    """
    choose = Chooser(key, recorded)
    module: Any = policy.bind(weights)  # a recurrent policy's `__call__` takes a further argument
    if memory is None:
        memory = policy.blank_memory()
    if memory is None:
        action, value = module(observation, choose)
        return Decision(action, value, choose.heads)
    action, value = module(observation, choose, memory)
    next_memory = policy.bind(weights).remember(memory, observation, action)
    return Decision(action, value, choose.heads, next_memory)


def init_weights(policy: Policy, observation: Any, key: Key[Array, ""]) -> Weights:
    """Return random weights for `policy` from `key`. `observation` is one unbatched example."""

    def call_all_submodules(policy: Any) -> None:
        memory = policy.blank_memory()
        if memory is None:
            policy(observation, Chooser())
        else:
            action, _ = policy(observation, Chooser(), memory)
            policy.remember(memory, observation, action)

    return policy.init(key, method=call_all_submodules)


def transfer_weights(trained: Weights, initial: Weights) -> Weights:
    """Return the weights `trained`, with a critic that has the shapes of the one in `initial`.

    The trained critic is kept if its shapes match, and otherwise replaced by the initial one. If `initial`
    has no critic, neither has the result.
    """
    params = dict(trained["params"])
    trained_critic = params.pop(CRITIC_NAME, None)
    initial_critic = initial["params"].get(CRITIC_NAME)
    if initial_critic is not None:
        shapes_match = jax.tree.map(jnp.shape, trained_critic) == jax.tree.map(jnp.shape, initial_critic)
        params[CRITIC_NAME] = trained_critic if shapes_match else initial_critic
    return trained | {"params": params}


def scan_rows(step: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, rows: Any) -> tuple[Carry, Any]:
    """Return `lax.scan(step, carry, rows)`, for a small number of rows.

    On a GPU the loop is unrolled, which saves the kernels that index and stack the rows.
    """
    device = jax.config.values["jax_default_device"]  # a CPU during export, whatever the backend
    device_platform = device.platform if isinstance(device, jax.Device) else device
    if "cpu" in (jax.default_backend(), device_platform):
        return lax.scan(step, carry, rows)
    # The barrier stops XLA from fusing all earlier rows into each kernel, which takes minutes to compile.
    return lax.scan(lambda carry, row: step(lax.optimization_barrier(carry), row), carry, rows, unroll=True)


class _Draw(NamedTuple):
    """A categorical choice whose log-probability has not been computed yet."""

    choice: Int[Array, "*batch"]
    scores: Float[Array, "*batch category"]
    is_active: Bool[Array, "*batch"]


class _RowChooser(Chooser):
    """Samples a `Categorical` as the argmax of its scores plus Gumbel noise, and defers its probabilities."""

    def __init__(self, key: Key[Array, ""] | None, noise: dict[str, Array]) -> None:
        super().__init__(key)
        self._noise = noise
        self.draws: dict[str, _Draw] = {}

    def __call__(
        self, name: str, distribution: distrax.Distribution, is_active: Bool[Array, "..."] | bool = True
    ) -> Array:
        if not isinstance(distribution, Categorical):
            return super().__call__(name, distribution, is_active)
        noisy_scores = distribution.scores + self._noise.get(name, 0)
        if noisy_scores.shape[-1] == 2:
            # A comparison fuses with its neighbours, whereas an argmax is a kernel of its own.
            choice = (noisy_scores[..., 1] > noisy_scores[..., 0]) * 1
        else:
            choice = noisy_scores.argmax(axis=-1)
        self.draws[name] = _Draw(choice, distribution.scores, jnp.broadcast_to(is_active, choice.shape))
        return choice


def _draw_gumbel_noise(
    key: Key[Array, ""], row_count: int, shapes: dict[str, tuple[int, ...]]
) -> dict[str, Array]:
    """Return Gumbel noise of shape `[row_count, *shape]` for each entry of `shapes`, from one draw."""
    sizes = [math.prod(shape) for shape in shapes.values()]
    noise = jax.random.gumbel(key, (row_count, sum(sizes)))
    parts = jnp.split(noise, np.cumsum(sizes, dtype=int), axis=1)
    return {name: part.reshape(row_count, *shapes[name]) for name, part in zip(shapes, parts, strict=False)}


def _evaluate_choice(
    distribution: distrax.Distribution, choice: Array, is_active: Bool[Array, "..."] | bool
) -> HeadOutput:
    log_prob, entropy = distribution.log_prob(choice), distribution.entropy()
    is_active = jnp.broadcast_to(is_active, log_prob.shape)
    return HeadOutput(
        choice=choice,
        mode=distribution.mode(),
        is_active=is_active,
        log_prob=jnp.where(is_active, log_prob, 0),
        entropy=jnp.where(is_active, entropy, 0),
    )


def _get_choices(heads: Mapping[str, HeadOutput | _Draw]) -> Choices:
    return {name: head.choice for name, head in heads.items()}
