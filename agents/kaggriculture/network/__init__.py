"""The farm's policy network: shared action heads on top of a small trunk or a transformer.

`policy.FarmPolicy` assembles the parts, and `presets.create_policy` builds it from a run's settings.
"""

NEURAL = "neural"  # the agent name of the shipped weights
