"""The settings of training for the hummingbird."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from verdax.agents.settings.common import (
    CloningSettings,
    FieldTag,
    Judging,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PPOSettings,
    RunSettings,
    UnitInterval,
)
from verdax.envs.hummingbird.settings import (
    DEFAULT_DENSITY,
    DEFAULT_RADIUS,
    DEFAULT_TILT,
    MIN_PILLAR_RADIUS,
    Blocking,
    Density,
    Evenness,
    PillarRadius,
    Radius,
    Senses,
    Tilt,
)

MIN_ACTION_STD = 0.05  # of a bird that samples its actions


@dataclass(frozen=True)
class IslandSettings:
    """How the hummingbird's training levels are generated."""

    generator: Annotated[str, FieldTag.STATIC] = "ppo"
    """ppo (the paper's island), designer (the island of the full design space), fixed, uniform, hill (hill
    climbing), plr (prioritised level replay), sfl (sampling for learnability), or your own subclass of
    LevelGenerator as module:Class or file.py:Class."""
    radius: Radius = DEFAULT_RADIUS
    """The radius r of `fixed`, and the initial one of `hill`."""
    density: Density = DEFAULT_DENSITY
    """The density c of `fixed`, and the initial one of `hill`."""
    penalties: bool = True
    """Whether `ppo`, `hill` and `designer` are penalised for overlap, slope and uneven spacing."""
    overlap_weight: NonNegativeFloat = 6.0
    """Multiplier of the overlap penalty in the generator's reward."""
    damping: Annotated[float, Meta(ge=0, lt=1)] = 0.5
    """The fraction of each update of `ppo` or `hill` that is not applied."""
    island_batch: Annotated[int, Meta(ge=8, multiple_of=4), FieldTag.STATIC] = 128
    """Episodes for each update of the generator `ppo`."""
    island_learning_rate: PositiveFloat = 2e-3
    """Learning rate of the generator `ppo`."""
    space: Annotated[Literal["paper", "full"], FieldTag.STATIC] = "paper"
    """What `fixed`, `uniform`, `plr` and `sfl` set: the paper's (r, c), or the full design space."""
    evenness: Evenness = 0.0
    """The evenness of `fixed` in the full design space."""
    tilt: Tilt = DEFAULT_TILT
    """The flowers' mean tilt in degrees, of `fixed` in the full design space."""
    blocking: Blocking = 0.0
    """The probability of a pillar on each leg of the route, of `fixed` in the full design space."""
    pillar_radius: PillarRadius = MIN_PILLAR_RADIUS
    """The pillars' radius in meters, of `fixed` in the full design space."""
    objective: Annotated[Literal["success", "learnability"], FieldTag.STATIC] = "success"
    """What `designer` seeks: a success rate p near `target_success`, or the highest p(1 - p)."""
    target_success: Annotated[float, Meta(gt=0, lt=1)] = 0.5
    """The success rate that `designer` targets with the objective `success`."""

    @property
    def has_full_space(self) -> bool:
        """Whether the levels come from the full design space."""
        return self.space == "full" or self.generator == "designer"


@dataclass(frozen=True)
class HummingbirdCloning(RunSettings):
    """Behaviour cloning for the hummingbird."""

    environment = "hummingbird"
    learner = "bc"

    teacher: Annotated[str, FieldTag.INPUT] = "script"
    """The policy to learn from: script, neural or a run directory."""
    bc: CloningSettings = CloningSettings(
        steps=10_000_000, environments=512, rollout=32, sequence=1, minibatches=16, stagger=31
    )
    judging: Judging = Judging(judged_games=512, judge_every=2_000_000)
    extended_features: bool | None = None
    """Whether the network also reads features for tilted flowers and blocked routes. By default it does if
    that of `init` does."""


@dataclass(frozen=True)
class HummingbirdSettings(RunSettings):
    """PPO for the hummingbird and its level generator."""

    environment = "hummingbird"
    learner = "ppo"

    ppo: PPOSettings = PPOSettings(
        steps=200_000_000,
        environments=512,
        rollout=32,
        minibatches=16,
        epochs=2,
        stagger=31,
        learning_rate=1e-3,
        gae_lambda=0.9,
        entropy_weight=0.002,
    )
    seeds: PositiveInt = 1
    """Number of independent learners, trained as one batch. Their seeds count up from `seed`."""
    near_flower_starts: UnitInterval = 0.5
    """The fraction of episodes that start in front of a flower."""
    senses: Senses = Senses()
    island: IslandSettings = IslandSettings()
    extended_features: bool | None = None
    """Whether the network also reads features for tilted flowers and blocked routes. By default it does in
    the full design space, or if that of `init` does."""
    init_std: Annotated[float, Meta(gt=MIN_ACTION_STD, le=1.5)] | None = None
    """With `init`, the standard deviation of the actions at the start. A trained bird's own is too low to
    explore harder levels."""
