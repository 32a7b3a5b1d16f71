"""Reading run directories of version 1, without changing their files. See also `version_1_names`."""

import json
from pathlib import Path
from typing import Any

# Fields of a training state that version 1 lacks. Their initial values are zeros.
ADDED_STATE_FIELDS = frozenset({"snapshot_record", "explained_variance", "warm_up_extension"})

_DEFAULTS_PATH = Path(__file__).with_name("defaults-v1.json")
_ADDED_FARM_SETTINGS = {"judge_opponent": ["starter", "script"], "neural_version": 1}
_ADDED_FARM_PPO_SETTINGS = {"explained_variance": 0.0, "anchor": "init", "snapshots": 4}


def migrate_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Convert `stored`, a version 1 `settings.json`, to version 2. New keys get the run's implied values."""
    migrated = stored | {"version": 2}
    if stored.get("environment") != "kaggriculture" or stored.get("learner") not in ("bc", "ppo"):
        return migrated
    if not isinstance(stored.get("network"), dict):  # a user's own settings class
        return migrated
    migrated |= _ADDED_FARM_SETTINGS | (_ADDED_FARM_PPO_SETTINGS if stored["learner"] == "ppo" else {})
    migrated["network"] = stored["network"] | {"version": 1}
    for name in stored.keys() & {"player", "ghost_player"}:
        migrated[name] = [] if stored[name] is None else [stored[name]]
    return migrated


def read_version_1_defaults(preset: str) -> dict[str, Any]:
    """Return the migrated version 1 defaults of `preset`: the name of a settings class, or `FINE_TUNING`."""
    return migrate_settings(json.loads(_DEFAULTS_PATH.read_bytes())[preset])
