"""Several hummingbirds in one level: their network, its training and loading."""

from typing import TYPE_CHECKING

from verdax.envs.common.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from verdax.agents.flock.network import FlockPolicy
    from verdax.agents.flock.roster import FlockAgent, load_flock_agent
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)

__all__ = ["FlockAgent", "FlockPolicy", "load_flock_agent"]
