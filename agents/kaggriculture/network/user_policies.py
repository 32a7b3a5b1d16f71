"""The classes that `--policy` names: importing them, and finding the one that a run needs."""

from collections.abc import Sequence
from typing import NamedTuple

from verdax.agents.common.user_classes import (
    ClassSource,
    ClassSources,
    UserClass,
    create_missing_class_error,
    find_class,
    import_class,
)
from verdax.agents.kaggriculture.network.trunk import Trunk
from verdax.agents.policy import Policy
from verdax.agents.settings.farm import NetworkSettings

_BASE_CLASSES = Trunk, Policy


class TrainingPolicies(NamedTuple):
    """The classes that the user has named for a training run. By default, none."""

    learner: UserClass | None = None
    opponents: tuple[UserClass, ...] = ()  # for the run directories of opponents and of the teacher

    @classmethod
    def from_sources(cls, policy: ClassSource | None, opponent_policy: ClassSources) -> "TrainingPolicies":
        """Import `policy` for the learner. The opponents may use both it and `opponent_policy`."""
        learner = None if policy is None else import_class(policy, _BASE_CLASSES, "--policy")
        opponents = import_policies(learner) + import_policies(opponent_policy, "--opponent-policy")
        return cls(learner, opponents)

    @property
    def learner_class(self) -> type | None:
        """The learner's `Trunk` or `Policy`, or None for the built-in network."""
        return self.learner.value if self.learner else None


NO_POLICIES = TrainingPolicies()


def import_policies(sources: ClassSources, option: str = "--policy") -> tuple[UserClass, ...]:
    """Import `sources`, which is one `Trunk` or `Policy`, a list of them or None, as given by `option`."""
    if sources is None:
        return ()
    source_list = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    return tuple(import_class(source, _BASE_CLASSES, option) for source in source_list)


def require_policy_class(run: object, network: NetworkSettings, policies: Sequence[UserClass]) -> type | None:
    """Return the one of `policies` that `network`, of `run`, needs, or None for the built-in network."""
    if network.policy_class is None:
        return None
    if not (policy := find_class(network.policy_class, policies)):
        raise create_missing_class_error(run, network.policy_class, "--policy")
    return policy.value
