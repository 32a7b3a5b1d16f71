"""The arms and settings of the hummingbird study. This module does not import JAX, so `--help` is fast."""

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

from msgspec import Meta

from verdax.agents.settings.hummingbird import HummingbirdSettings, IslandSettings
from verdax.arena.hummingbird.settings import LayoutCount, LayoutSeed
from verdax.envs.hummingbird.settings import Senses


class Arm(NamedTuple):
    """One experimental condition: what the bird observes, and how its levels are generated."""

    senses: Senses = Senses()
    island: IslandSettings = IslandSettings()


PAPER_ARMS = {
    "stage-1": Arm(Senses(normal=False, orientation=False, parameters=False), IslandSettings("uniform")),
    "stage-2": Arm(Senses(parameters=False), IslandSettings("uniform")),
    "stage-3": Arm(island=IslandSettings("hill", penalties=False, damping=0.0)),
    "stage-4": Arm(),
    "no-normal": Arm(Senses(normal=False)),
    "no-rays": Arm(Senses(rays=False)),
    "no-parameters": Arm(Senses(parameters=False)),
    "unrestrained": Arm(island=IslandSettings(penalties=False, damping=0.0)),
    **{name: Arm(island=IslandSettings(name)) for name in ("fixed", "uniform", "hill", "plr", "sfl")},
}
# These fine-tune one bird in the full design space, and are evaluated on the held-out suites.
CURRICULUM_ARMS = {
    "designer": Arm(island=IslandSettings("designer")),
    **{f"full-{name}": Arm(island=IslandSettings(name, space="full")) for name in ("uniform", "plr", "sfl")},
}
BASELINE_ARM = "full-uniform"
ARMS = PAPER_ARMS | CURRICULUM_ARMS

# With few environments, an episode spans few updates, so a generator learns from a recent bird's results.
CURRICULUM_SETTINGS = HummingbirdSettings(
    init="neural-v1",
    init_std=0.25,
    near_flower_starts=0.25,
    ppo=replace(HummingbirdSettings.ppo, environments=128, rollout=64, stagger=15),
)


@dataclass(frozen=True)
class StudySettings:
    """The budget, seeds and layouts, which are the same for every arm."""

    steps: Annotated[int, Meta(ge=1)] = 6_000_000
    """The number of training decisions for each seed of each arm."""
    seeds: Annotated[int, Meta(ge=1)] = 3
    """The number of training seeds."""
    seed: LayoutSeed = 0
    """The first training seed, and the first layout's seed."""
    layouts: LayoutCount = 1000
    """The number of unseen layouts at r = 7, c = 0.5. Other (r, c) get a quarter as many."""
    arms: tuple[str, ...] = tuple(PAPER_ARMS)
    """The arms to run. Those of the full design space are designer, full-uniform, full-plr and full-sfl."""

    def make_run_settings(self, arm_name: str) -> HummingbirdSettings:
        """Return the settings of the training run of the arm `arm_name`."""
        arm = ARMS[arm_name]
        base = (
            CURRICULUM_SETTINGS
            if arm_name in CURRICULUM_ARMS
            else HummingbirdSettings(ppo=HummingbirdSettings.ppo)
        )
        ppo = replace(base.ppo, steps=self.steps)
        return replace(base, seed=self.seed, ppo=ppo, seeds=self.seeds, senses=arm.senses, island=arm.island)
