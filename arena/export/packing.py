"""Writing the files of a submission archive. docs/formats.md describes them."""

import ast
import gzip
import hashlib
import io
import json
import tarfile
from pathlib import Path, PurePosixPath

import jax
import msgspec
import numpy as np

from verdax.arena.export.player import ARRAYS_FILE, MANIFEST_FILE, PROGRAM_FILE
from verdax.arena.export.program import ExportedProgram
from verdax.envs.kaggriculture.configuration import Configuration

FORMAT_VERSION = 1
_RUNNER_KEYS = ("actTimeout", "runTimeout", "maxLogLength")  # configuration keys that are not rules
_COMPRESSION_LEVEL = 6  # the default of 9 is many times slower on an index of tapes
_MAIN_FILE = Path(__file__).with_name("main.py")
_PACKAGE_ROOT = Path(__file__).parents[2]


def write_submission_archive(program: ExportedProgram, configuration: Configuration, archive: Path) -> None:
    """Write `program`, which plays by `configuration`, to the gzipped tar file `archive`.

    The archive has no timestamps, so the same program gives the same bytes.
    """
    official_configuration = msgspec.to_builtins(configuration)
    manifest = {
        "version": FORMAT_VERSION,
        "jax": jax.__version__,
        "configuration": {
            key: value for key, value in official_configuration.items() if key not in _RUNNER_KEYS
        },
        "opening_stock": configuration.get_opening_stock(),
        "state": list(program.initial_state),
        "memory": list(program.memory),
        "arguments": program.arguments,
    }
    files = _bundle_sources() | {
        MANIFEST_FILE: json.dumps(manifest, indent=2).encode(),
        PROGRAM_FILE: program.code,
        ARRAYS_FILE: _encode_npz(program.initial_state | program.memory | program.constants),
    }
    with (
        gzip.GzipFile(archive, "wb", _COMPRESSION_LEVEL, mtime=0) as stream,
        tarfile.open(fileobj=stream, mode="w") as tar,
    ):
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def _bundle_sources() -> dict[str, bytes]:
    """Return `main.py` and a copy of the Verdax modules that it imports, by path in the archive.

    `env.run` loads both agents into one process, which may hold Verdax or another archive's copy of it. So
    the copy is a package named after a hash of its content.
    """
    main_source = _MAIN_FILE.read_bytes()
    modules = _read_imported_modules(main_source)
    package = "verdax_" + hashlib.sha256(b"".join(modules.values())).hexdigest()[:12]
    # Empty `__init__.py` files replace Verdax's own, which refer to modules that are not bundled.
    init_files = {
        str(parent / "__init__.py"): b"" for path in modules for parent in PurePosixPath(path).parents
    }
    sources = {f"{package}/{path}": source for path, source in (init_files | modules).items()}
    return {
        path: source.replace(b"from verdax.", f"from {package}.".encode())
        for path, source in ({"main.py": main_source} | sources).items()
    }


def _read_imported_modules(main_source: bytes) -> dict[str, bytes]:
    """Return the source of each Verdax module that `main_source` imports at any depth, sorted by path.

    These modules may import only the standard library, NumPy, JAX and each other. They must name each other
    at the top level, as `from verdax.MODULE import ...`, and never through a package.
    """
    modules: dict[str, bytes] = {}
    pending_sources = [main_source]
    while pending_sources:
        for node in ast.parse(pending_sources.pop()).body:
            if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("verdax."):
                path = node.module.removeprefix("verdax.").replace(".", "/") + ".py"
                if path not in modules:
                    modules[path] = (_PACKAGE_ROOT / path).read_bytes()
                    pending_sources.append(modules[path])
    return dict(sorted(modules.items()))


def _encode_npz(arrays: dict[str, np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()
