"""Saving and loading host arrays with Orbax: on one host, under any path, and with one error per failure."""

import asyncio
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as orbax
from orbax.checkpoint import v1 as ocp

from verdax.agents.storage.state_arrays import NamedArrays

_ITEM_NAME = "state"
_PLAIN_PATH = re.compile(r"[\w/. -]*", re.ASCII)


def save_arrays(path: Path, arrays: NamedArrays, metadata: dict[str, Any]) -> None:
    """Save `arrays` and `metadata` from this host alone in the new directory `path`, whose name is ASCII."""
    # The v1 API's `save` runs a collective over all hosts, whichever of them are active.
    host = jax.process_index()
    options = orbax.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    with (
        _link_plain_path(path.parent) as parent,
        _silence_duplicate_errors(),
        orbax.Checkpointer(_create_handler(options), multiprocessing_options=options) as checkpointer,
    ):
        items = orbax.args.Composite(**{_ITEM_NAME: orbax.args.PyTreeSave(arrays)})
        checkpointer.save(parent / path.name, args=items, custom_metadata=metadata)


def load_arrays(path: Path, is_selected: Callable[[str], bool]) -> tuple[NamedArrays, dict[str, Any]]:
    """Return the arrays at `path` whose names `is_selected` accepts, and the metadata saved with them."""
    with (
        _link_plain_path(path) as link,
        _silence_duplicate_errors(),
        _create_context(),
        _merge_process_stores(link) as merged,
    ):
        stored = ocp.metadata(merged, checkpointable_name=_ITEM_NAME)
        types = dict.fromkeys(filter(is_selected, stored.metadata), np.ndarray)
        arrays = ocp.load(merged, types, checkpointable_name=_ITEM_NAME) if types else {}
    return arrays, stored.custom_metadata or {}


def _create_handler(options: orbax.options.MultiprocessingOptions) -> orbax.CompositeCheckpointHandler:
    registry = orbax.DefaultCheckpointHandlerRegistry()
    item_handler = orbax.PyTreeCheckpointHandler(use_zarr3=True, multiprocessing_options=options)
    registry.add(_ITEM_NAME, orbax.args.PyTreeSave, item_handler)
    return orbax.CompositeCheckpointHandler(
        composite_options=orbax.CompositeOptions(multiprocessing_options=options), handler_registry=registry
    )


def _create_context() -> ocp.Context:
    """Create a single-host context, so that a failure leaves no other host waiting at an Orbax barrier."""
    context, host = ocp.Context(), jax.process_index()
    context.multiprocessing.primary_host, context.multiprocessing.active_processes = host, {host}
    context.multiprocessing.barrier_sync_key_prefix = f"host_{host}"
    context.pytree.loading.partial_load = True
    return context


@contextmanager
def _silence_duplicate_errors() -> Iterator[None]:
    """Suppress the tracebacks that Orbax prints, beside raising, for each thread and pending operation."""
    previous_hook = sys.unraisablehook

    def handle_exception(unraisable: Any) -> None:
        if (unraisable.exc_type, str(unraisable.exc_value)) != (RuntimeError, "Event loop is closed"):
            previous_hook(unraisable)

    def is_below_warning(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING

    loggers = [logging.getLogger(name) for name in ("absl", "asyncio", "concurrent.futures")]
    for logger in loggers:
        logger.addFilter(is_below_warning)
    # Without a root handler, absl would install one, which prints each later warning of Verdax a second time.
    logging.root.addHandler(null_handler := logging.NullHandler())
    sys.unraisablehook = handle_exception
    try:
        yield
        sys.unraisablehook = previous_hook  # not after an error, which TensorStore's operations outlive
    finally:
        logging.root.removeHandler(null_handler)
        for logger in loggers:
            logger.removeFilter(is_below_warning)


@contextmanager
def _link_plain_path(path: Path) -> Iterator[Path]:
    """Yield an absolute path to `path` with no special characters: Orbax globs unescaped and needs UTF-8."""
    path = path.resolve()
    if _PLAIN_PATH.fullmatch(str(path)):
        yield path
        return
    with _create_plain_directory() as temporary:
        (link := temporary / "link").symlink_to(path)
        yield link


@contextmanager
def _create_plain_directory() -> Iterator[Path]:
    parent = tempfile.gettempdir()
    with tempfile.TemporaryDirectory(dir=parent if _PLAIN_PATH.fullmatch(parent) else "/tmp") as temporary:
        yield Path(temporary)


@contextmanager
def _merge_process_stores(path: Path) -> Iterator[Path]:
    """Yield a readable view of a checkpoint that Orbax left unmerged, as under a path with brackets."""
    if (path / _ITEM_NAME / "manifest.ocdbt").exists():
        yield path
        return
    with _create_plain_directory() as temporary, ThreadPoolExecutor(1) as executor:
        view = Path(shutil.copytree(path, temporary / "view", copy_function=os.symlink))
        context = orbax.type_handlers.get_ts_context()
        merge = orbax.type_handlers.merge_ocdbt_per_process_files(view / _ITEM_NAME, context, use_zarr3=True)
        executor.submit(asyncio.run, merge).result()  # a notebook's thread already runs an event loop
        yield view
