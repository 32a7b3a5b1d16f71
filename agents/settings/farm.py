"""The settings of training on the farm."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta
from tyro.conf import Suppress

from verdax.agents.settings.common import (
    CloningSettings,
    ConfigurationKeys,
    Inputs,
    Judging,
    OptionalInput,
    PositiveInt,
    PPOSettings,
    RunSettings,
    UnitInterval,
)

SELF_PLAY = "self"  # the opponent that is the learner itself
PAST_VERSIONS = "past"  # the opponent that is drawn from snapshots of the learner


def _convert_to_labels(labels: tuple[str, ...] | str | None) -> tuple[str, ...]:
    """Accept one player label or None in place of a tuple of labels."""
    if isinstance(labels, tuple | list):
        return labels
    return () if labels is None else (labels,)


@dataclass(frozen=True)
class NetworkSettings:
    """The farm's policy network. With `init`, that agent's network is used."""

    preset: Literal["small", "full"] = "small"
    """`small` trains on a CPU. `full` is the transformer of 20 million parameters, for a GPU."""
    raw: bool = False
    """Units choose each move, rather than a destination tile."""
    width: Annotated[int, Meta(ge=64, le=4096, multiple_of=64)] | None = None
    """Width of the trunk. By default, 128 for `small` and 384 for `full`."""
    depth: Annotated[int, Meta(ge=1, le=64)] | None = None
    """Layers of the trunk. By default, 2 for `small` and 8 for `full`."""
    version: Annotated[Literal[1, 2], Suppress] = 2  # of the inputs, the memory and the critic
    policy_class: Annotated[str | None, Suppress] = None  # the name that --policy gave; never imported


@dataclass(frozen=True)
class FarmRunSettings(RunSettings):
    """The settings that PPO and cloning share on the farm."""

    environment = "kaggriculture"

    network: NetworkSettings = NetworkSettings()
    # The official keys of the games in training and in evaluation. Those with default values are not stored.
    configuration: ConfigurationKeys = field(default_factory=dict, hash=False, kw_only=True)
    opponent: Inputs = ("starter",)
    """Opponents, each in an equal share of the environments. Besides agents, `self` is self-play with both
    seats learning, and `past` is earlier versions of the learner."""
    ghosts: Inputs = ()
    """Recorded games, whose players get one more equal share: files, directories, archives or datasets."""
    ghost_player: tuple[str, ...] = ()
    """The recorded players whose ghosts are opponents. By default, all of them."""
    judging: Judging = Judging()
    judge_opponent: Inputs = ()
    """Agents or submissions that a candidate checkpoint is evaluated against; `self` is the best checkpoint
    so far. By default, the run's own opponents and ghosts, with `self` and `past` as one."""
    judge_ghosts: Inputs = ()
    """Recorded games that a candidate is also evaluated in. `ghost_player` selects their ghosts too."""
    samples: Annotated[bool, Suppress] = False  # whether the trained agent samples its actions
    checksum: Annotated[int, Suppress] = 0  # of the recorded games
    neural_version: Annotated[Literal[1, 2], Suppress] = 2  # of `neural` as a teacher or an opponent

    def __post_init__(self) -> None:
        object.__setattr__(self, "ghost_player", _convert_to_labels(self.ghost_player))


@dataclass(frozen=True)
class FarmSettings(FarmRunSettings):
    """PPO on the farm."""

    learner = "ppo"

    ppo: PPOSettings = PPOSettings(steps=10_000_000, learning_rate=4e-4, critic_boost=3.0)
    # Training from scratch spreads a rare order, such as land, over many steps, so it is never the mode.
    samples: Annotated[bool, Suppress] = True
    reward: Literal["margin", "win", "money", "assets", "work"] = "assets"
    """`margin` is the gain in money minus the opponent's, and `win` is 1, 0 or -1 at the end.
    `assets` adds the value of growth and stock to money as they appear. `work` is the value that the units
    add; it does not reward trades, so trading stays that of `init`."""
    sharpness: Annotated[float, Meta(gt=0, le=100)] = 1.0
    """Multiplier of the logits in training. Above 1, sampled actions are closer to the mode."""
    explained_variance: UnitInterval = 0.1
    """A warm-up continues until the critic explains this fraction of the variance of the true returns, or
    until a quarter of the run is over."""
    anchor: Literal["promoted", "init"] = "promoted"
    """The reference of the KL penalty: the last checkpoint that won its evaluation, or always `init`."""
    snapshots: Annotated[int, Meta(ge=2, le=64)] = 8
    """Number of earlier versions that `past` keeps."""
    replicas: PositiveInt = 1
    """Number of environments that play the same game: its seed, seat, town and opponent. Their mean
    advantage at each step is luck, and is subtracted."""


# The default of --discount for each reward.
DEFAULT_DISCOUNTS = {"margin": 1.0, "win": 1.0, "money": 0.99, "assets": 0.99, "work": 0.95}

# The defaults of `train.py ppo kaggriculture --init RUN`.
FINE_TUNING = FarmSettings(
    opponent=(SELF_PLAY, PAST_VERSIONS, "script"),
    ppo=PPOSettings(
        steps=2_000_000,
        environments=256,
        learning_rate=3e-5,
        critic_boost=30.0,
        discount=1.0,
        gae_lambda=0.9,
        advantage_limit=10.0,
        entropy_weight=0.0,
        anchor_weight=0.05,
        warm_up=360_000,
    ),
    reward="margin",
    sharpness=2.0,
    judging=Judging(judged_games=256, judge_every=1_000_000),
)


@dataclass(frozen=True)
class FarmCloning(FarmRunSettings):
    """Behaviour cloning on the farm."""

    learner = "bc"

    games: Inputs = ()
    """Recorded games to learn from: files, directories, archives or datasets."""
    player: tuple[str, ...] = ()
    """The recorded players to learn from. By default, all of them."""
    play_as: str | None = None
    """The player that the clone plays as. By default, evaluation games choose, or else the recorded wins."""
    winners: bool = False
    """Learn only from the seats that won."""
    teacher: OptionalInput = None
    """An agent to learn from instead of recorded games, such as `script`."""
    opponent: Inputs = ("starter", "script")
    """A live teacher's opponents, each in an equal share of the environments."""
    judging: Judging = Judging(judge_every=2_000_000)
    bc: CloningSettings = CloningSettings(steps=4_000_000, environments=512, sequence=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "player", _convert_to_labels(self.player))
