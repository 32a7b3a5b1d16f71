"""Checksums of what determines a player's moves, which detect a change under the same name."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from verdax.agents.agent import GAME_AXIS, Agent, Remembering, bind_agent
from verdax.agents.kaggriculture.planner.agent import Planner
from verdax.arena.games.players import CommandPlayer, Player, RecordedPlayer
from verdax.arena.submissions import Submission, events
from verdax.arena.submissions.references import find_referenced_files
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.schedule import Schedule
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.engine import reset
from verdax.envs.kaggriculture.engine.rules import make_rules
from verdax.envs.kaggriculture.observation import observe_player

_MAX_LISTED_FILES = 3
_MEMORY_ADDRESS = re.compile(r"0x[0-9a-f]+")


class ProgramFingerprint(msgspec.Struct, tag_field="kind", tag="jax"):
    """The SHA-256 checksums of a JAX agent."""

    program: str  # of the traced turn, with its constants
    weights: str  # of the agent's pytree leaves
    jax: str  # the version that traced it


class FileFingerprint(msgspec.Struct, tag_field="kind", tag="submission"):
    """The SHA-256 checksums of a submission's files. Paths are relative to its main file's directory."""

    files: dict[str, str]
    outputs: list[str]  # files that the agent writes, which do not count
    time_bank: float


Fingerprint = ProgramFingerprint | FileFingerprint


def compute_fingerprint(
    player: Player, configuration: Configuration, stored: Fingerprint | None, league_path: Path
) -> Fingerprint:
    """Return the fingerprint of `player` in games under `configuration`.

    For a submission it also covers the files of its `stored` fingerprint, and never the file `league_path`.
    """
    if isinstance(player, RecordedPlayer | CommandPlayer):
        raise VerdaxError("A league uses fresh seeds, so a recorded player cannot play in it")
    if not isinstance(player, Submission):
        agent = player.follower if isinstance(player, Planner) else player
        return _compute_program_fingerprint(agent, configuration)
    paths, outputs = set(_list_source_files(player)), []
    if isinstance(stored, FileFingerprint):
        paths, outputs = paths | stored.files.keys(), stored.outputs
    paths -= {*outputs, _get_relative_path(player, league_path.resolve())}
    return FileFingerprint(_hash_files(player, paths), outputs, player.time_bank)


def add_accessed_files(fingerprint: FileFingerprint, submission: Submission) -> None:
    """Add to `fingerprint` the files that `submission` has read in its games, and exclude its outputs."""

    def list_paths(event_kind: str) -> set[str]:
        subjects = (subject for kind, subject in submission.events if kind == event_kind)
        return {_get_relative_path(submission, Path(subject)) for subject in subjects}

    written = _hash_files(submission, list_paths(events.WRITE) - set(fingerprint.outputs))
    # An input that is opened for writing but not modified, such as a memory map, still counts.
    outputs = [path for path, checksum in written.items() if fingerprint.files.get(path) != checksum]
    fingerprint.outputs = sorted([*fingerprint.outputs, *outputs])
    for path in outputs:
        fingerprint.files.pop(path, None)
    new_paths = list_paths(events.READ) - {*fingerprint.files, *fingerprint.outputs}
    fingerprint.files |= _hash_files(submission, new_paths)


def describe_change(stored: Fingerprint, current: Fingerprint) -> str | None:
    """Describe how `current` differs from `stored`, or return None if they identify the same player."""
    if isinstance(stored, FileFingerprint) and isinstance(current, FileFingerprint):
        if changed := sorted({path for path, _ in stored.files.items() ^ current.files.items()}):
            ellipsis = ", ..." if len(changed) > _MAX_LISTED_FILES else ""
            return f"its files differ ({', '.join(changed[:_MAX_LISTED_FILES])}{ellipsis})"
        if stored.time_bank != current.time_bank:
            return f"it played with --time-bank {stored.time_bank:g}, not {current.time_bank:g}"
        return None
    if isinstance(stored, ProgramFingerprint) and isinstance(current, ProgramFingerprint):
        if stored.weights != current.weights:
            return "its weights or parameters differ"
        if stored.program != current.program:
            return "its program differs" + (f" from that of JAX {stored.jax}" * (stored.jax != current.jax))
        return None
    return "it is another kind of agent"


def _compute_program_fingerprint(
    agent: Agent | Remembering, configuration: Configuration
) -> ProgramFingerprint:
    """Trace a turn of `agent`, which captures its code, closures, globals and static settings."""
    rules = make_rules(configuration, schedule=Schedule())
    bound_agent = bind_agent(agent, rules)
    observation = jax.eval_shape(lambda: observe_player(rules, reset(rules, 0), jnp.int32(0)))

    def play_first_turn(agent: Remembering, observation: Any) -> Any:
        def act(key: jax.Array) -> Any:
            return agent.act(agent.begin(observation), observation, key)

        return jax.vmap(act, axis_name=GAME_AXIS)(jax.random.key(0)[None])

    program = jax.make_jaxpr(play_first_turn)(bound_agent, observation)
    return ProgramFingerprint(
        _hash_value(program), _hash_value(jax.tree.leaves(bound_agent)), jax.__version__
    )


def _hash_value(root: Any) -> str:
    """Hash a jaxpr or arrays by content. A jaxpr's text has addresses, and depends on JAX's caches."""
    checksums_by_id: dict[int, str] = {}  # a program calls one inner jaxpr many times

    def hash_jaxpr(jaxpr: Jaxpr) -> str:
        indices = {variable: index for index, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def encode_atoms(atoms: list[Any]) -> list[Any]:
            return [encode(atom.val) if isinstance(atom, Literal) else indices[atom] for atom in atoms]

        rows: list[Any] = [[str(variable.aval) for variable in indices]]
        for equation in jaxpr.eqns:
            parameters = encode(sorted(equation.params.items()))
            rows.append((equation.primitive.name, parameters, encode_atoms(equation.invars)))
            for variable in equation.outvars:
                indices[variable] = len(indices)
        return _hash_bytes(ascii([rows, encode_atoms(jaxpr.outvars)]).encode())

    def encode(value: Any) -> Any:
        if isinstance(value, ClosedJaxpr):
            return encode([value.jaxpr, value.consts])
        if isinstance(value, Jaxpr):
            if id(value) not in checksums_by_id:
                checksums_by_id[id(value)] = hash_jaxpr(value)
            return checksums_by_id[id(value)]
        if isinstance(value, list | tuple):
            return [encode(item) for item in value]
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return encode(jax.random.key_data(value))
        if hasattr(value, "__array__") and not isinstance(value, type):
            array = np.asarray(value)
            return array.dtype.name, array.shape, _hash_bytes(array.tobytes())
        return _MEMORY_ADDRESS.sub("", repr(value))

    return _hash_bytes(ascii(encode(root)).encode())


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _hash_files(submission: Submission, paths: Collection[str]) -> dict[str, str]:
    """Return the checksums of those `paths` that are files in the snapshot of `submission`."""
    checksums = {}
    for path in sorted(paths):
        if (file := submission.main.parent / path).is_file():
            with file.open("rb") as stream:
                checksums[path] = hashlib.file_digest(stream, "sha256").hexdigest()
    return checksums


def _get_relative_path(submission: Submission, path: Path) -> str:
    """Return the absolute `path`, in the snapshot or outside it, relative to the main file's directory."""
    snapshot = submission.snapshot
    return os.path.relpath(
        path, submission.main.parent if path.is_relative_to(snapshot.root) else snapshot.original
    )


def _list_source_files(submission: Submission) -> Iterator[str]:
    """Yield all files of a directory or an archive, or a Python file and those that it refers to."""
    directory = submission.main.parent
    if submission.path.is_dir() or submission.snapshot.original == submission.snapshot.root:
        for path in directory.rglob("*"):
            relative_path = path.relative_to(directory)
            if not any(part.startswith((".", "__pycache__")) for part in relative_path.parts):
                yield str(relative_path)
        return
    # The other files beside a Python file may be other agents, reports or a whole project.
    yield from find_referenced_files(submission.main)
