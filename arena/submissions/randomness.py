"""Seeding the random generators that an agent leaves unseeded."""

import os
import random
import sys
from typing import Any

_SEED_BITS = 128


class SeededEntropy:
    """Replaces the system's entropy with `random_seed` in `module`, which is `random` or a copy of it."""

    def __init__(self, module: Any, random_seed: str) -> None:
        self._module, original_seed = module, module.Random.seed

        def seed_deterministically(generator: random.Random, a: Any = None, version: int = 2) -> None:
            original_seed(generator, self._seed_source.getrandbits(_SEED_BITS) if a is None else a, version)

        module.Random.seed = seed_deterministically
        module.seed = module.random.__self__.seed
        self._seed_generators(random_seed)

    def count_fork(self) -> None:
        """Count a fork of this process, so that each child gets a different seed."""
        self._fork_count += 1

    def reseed_child(self) -> None:
        """Reseed a forked child. Otherwise all processes of an agent's pool would draw the same numbers."""
        self._seed_generators(f"{self._random_seed}/{self._fork_count}")

    def _seed_generators(self, random_seed: str) -> None:
        self._random_seed, self._fork_count = random_seed, 0
        self._module.seed(random_seed)
        self._seed_source = self._module.Random(f"{random_seed}/seeds")
        # NumPy seeds its global generator and `default_rng()` through `secrets`, which reads this function.
        self._module._urandom = self._module.Random(f"{random_seed}/bytes").randbytes


def seed_process(random_seed: str) -> None:
    """Seed `random` and NumPy with `random_seed`, whether or not NumPy is already imported."""
    entropy = SeededEntropy(random, random_seed)
    os.register_at_fork(before=entropy.count_fork, after_in_child=entropy.reseed_child)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.set_state(numpy_random.RandomState().get_state())  # the state after a first import
