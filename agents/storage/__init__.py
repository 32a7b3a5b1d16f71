"""The files of a run directory, which `verdax.agents.runs` opens."""
