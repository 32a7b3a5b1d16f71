"""The settings of training for several hummingbirds."""

from dataclasses import dataclass

from verdax.agents.settings.common import OptionalInput, PPOSettings, RunSettings, UnitInterval
from verdax.envs.hummingbird.flock_settings import BirdCount, FlockMode
from verdax.envs.hummingbird.settings import DEFAULT_DENSITY, DEFAULT_RADIUS, Density, Radius, Senses


@dataclass(frozen=True)
class FlockSettings(RunSettings):
    """PPO for several birds in one level, which share one network."""

    environment = "flock"
    learner = "ppo"

    init: OptionalInput = "neural"
    """The weights to start from: `neural`, or the run directory of a bird or a flock. None is random."""
    birds: BirdCount = 2
    """The number of birds, from 2 to 4."""
    mode: FlockMode = "cooperate"
    """Whether the birds share their rewards, or each keeps its own."""
    freeze_flight: bool = True
    """Keep the flight of `init`, and train only the selection of targets."""
    radius: Radius = DEFAULT_RADIUS
    """The radius r of the training levels."""
    density: Density = DEFAULT_DENSITY
    """The density c of the training levels."""
    near_flower_starts: UnitInterval = 0.0
    """The fraction of birds that start in front of a flower. Use 0.5 with random initial weights."""
    senses: Senses = Senses()
    ppo: PPOSettings = PPOSettings(
        steps=3_000_000,
        environments=256,
        rollout=32,
        minibatches=16,
        epochs=2,
        stagger=15,
        learning_rate=1e-3,
        gae_lambda=0.95,
        entropy_weight=0.005,
    )
