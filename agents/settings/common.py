"""The settings that both environments share, and the annotations of settings fields."""

from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Annotated, Any, ClassVar, get_args, get_origin, get_type_hints

from msgspec import Meta
from tyro.conf import Suppress


class FieldTag(Enum):
    """Metadata in a settings field's `Annotated` type that selects how the field is handled."""

    STATIC = auto()  # a compile-time constant; a learner's other settings are traced
    INPUT = auto()  # names agents or paths, which are normalised and compared between hosts
    # `arena.sizing.widened` multiplies the fields of each of these kinds by that kind's factor.
    ENVIRONMENT_COUNT = auto()
    STEP_COUNT = auto()
    MINIBATCH_COUNT = auto()
    GAME_COUNT = auto()


def find_tagged_fields(settings_type: type, tag: FieldTag) -> list[str]:
    """Return the names of the fields of the dataclass `settings_type` that are annotated with `tag`."""
    hints = get_type_hints(settings_type, include_extras=True)
    return [
        setting.name
        for setting in fields(settings_type)
        if get_origin(hints[setting.name]) is Annotated and tag in get_args(hints[setting.name])
    ]


PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
PositiveFloat = Annotated[float, Meta(gt=0)]
NonNegativeFloat = Annotated[float, Meta(ge=0)]
UnitInterval = Annotated[float, Meta(ge=0, le=1)]
StaticSize = Annotated[PositiveInt, FieldTag.STATIC]
OptionalInput = Annotated[str | None, FieldTag.INPUT]
Inputs = Annotated[tuple[str, ...], FieldTag.INPUT]
# Official configuration keys of the farm. The commands parse `--configuration JSON` into such a field.
ConfigurationKeys = Annotated[dict[str, Any], Suppress]


@dataclass(frozen=True)
class LearnerSettings:
    """The settings that all learners share."""

    at_once: Annotated[PositiveInt | None, FieldTag.STATIC] = None
    """Maximum samples in one gradient computation on a device. Fewer need less memory and change only
    rounding, so a run may resume with another value. By default, chosen for the network and the device."""


@dataclass(frozen=True)
class PPOSettings(LearnerSettings):
    """Proximal policy optimisation."""

    steps: Annotated[StaticSize, FieldTag.STEP_COUNT] = 40_000_000
    """Environment steps in the whole run. A larger value extends an existing run."""
    environments: Annotated[StaticSize, FieldTag.ENVIRONMENT_COUNT] = 64
    """Number of parallel environments."""
    rollout: StaticSize = 48
    """Steps of each environment between two updates."""
    sequence: StaticSize = 1
    """Consecutive steps over which a recurrent policy is backpropagated."""
    minibatches: Annotated[StaticSize, FieldTag.MINIBATCH_COUNT] = 12
    """Gradient steps in each epoch."""
    epochs: StaticSize = 1
    """Passes over each rollout."""
    stagger: Annotated[NonNegativeInt, FieldTag.STATIC] = 15
    """The first episodes are truncated after 1 to this many rollouts, to desynchronise the environments."""
    learning_rate: PositiveFloat = 1.5e-3
    """Adam's initial learning rate. It decays linearly to zero."""
    critic_boost: NonNegativeFloat = 1.0
    """Multiplier of the learning rate for the policy's submodule `critic`."""
    discount: UnitInterval = 0.99
    """Discount per step. For the farm, the default depends on `reward`: 1 for `margin` and `win`."""
    gae_lambda: UnitInterval = 0.85
    """Lambda of generalised advantage estimation."""
    advantage_limit: PositiveFloat = 1000.0
    """Advantages are clipped at this multiple of their mean magnitude, so that no outlier dominates."""
    clip: NonNegativeFloat = 0.2
    """Maximum deviation from 1 of each action component's probability ratio."""
    entropy_weight: NonNegativeFloat = 0.003
    """Coefficient of the entropy bonus."""
    anchor_weight: NonNegativeFloat = 0.0
    """Coefficient of the KL divergence from the reference policy, which is initially that of `init`."""
    warm_up: Annotated[NonNegativeInt, FieldTag.STATIC, FieldTag.STEP_COUNT] = 0
    """Minimum number of initial steps in which only the critic is trained."""
    value_weight: NonNegativeFloat = 0.5
    """Coefficient of the critic's loss."""
    max_gradient_norm: PositiveFloat = 1.0
    """Gradients are clipped to this global norm."""


@dataclass(frozen=True)
class CloningSettings(LearnerSettings):
    """Behaviour cloning."""

    steps: Annotated[StaticSize, FieldTag.STEP_COUNT] = 2_000_000
    """Training steps in the whole run. A larger value extends an existing run."""
    environments: Annotated[StaticSize, FieldTag.ENVIRONMENT_COUNT] = 256
    """Number of parallel environments."""
    held_out: Annotated[NonNegativeInt, FieldTag.STATIC] = 16
    """Additional environments, which only measure accuracy."""
    rollout: StaticSize = 24
    """Steps of each environment between two updates."""
    sequence: StaticSize = 4
    """Consecutive steps over which a recurrent policy is backpropagated."""
    minibatches: Annotated[StaticSize, FieldTag.MINIBATCH_COUNT] = 24
    """Gradient steps on each rollout."""
    stagger: StaticSize = 30
    """The first episodes are truncated after 1 to this many rollouts, to desynchronise the environments."""
    learning_rate: PositiveFloat = 3e-3
    """Initial learning rate. It decays linearly to zero."""
    weight_decay: NonNegativeFloat = 0.03
    """Weight decay of the dense layers."""
    dagger: UnitInterval = 1.0
    """With a live teacher, the fraction of steps that the student plays from the middle of the run on."""
    max_gradient_norm: PositiveFloat = 5.0
    """Gradients are clipped to this global norm."""


@dataclass(frozen=True)
class Judging:
    """Checkpoint selection: evaluation games choose the weights that a run directory plays."""

    judged_games: Annotated[int, Meta(ge=0, le=65_536), FieldTag.GAME_COUNT] = 128
    """Evaluation games for each candidate checkpoint. With 0, the latest weights play."""
    judge_every: Annotated[PositiveInt, FieldTag.STEP_COUNT] = 500_000
    """Steps between evaluations. The run's final weights are evaluated too."""


@dataclass(frozen=True)
class RunSettings:
    """The base of the built-in runs' settings. A run directory resumes only with its stored settings."""

    environment: ClassVar[str]
    learner: ClassVar[str]

    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    """Seed of the initial weights, the episodes and the sampling."""
    init: OptionalInput = None
    """A run directory whose weights to start from, also as RUN@latest or RUN@STEP, or `neural`."""
    keep_every: PositiveInt | None = field(default=None, kw_only=True)
    """Keep a checkpoint at this interval of steps, to play as RUN@STEP. By default, only the last two."""
