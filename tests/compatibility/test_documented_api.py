"""The examples, imports and names in the manual and the notebooks of release 0.1.0 still work."""

import ast
import inspect
import json
import pkgutil
import re
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
with tarfile.open(ROOT / "tests/samples/release_0_1_0/samples.tar.xz") as archive:
    RELEASED_DOCUMENTS = {
        Path(member.name).name: archive.extractfile(member).read().decode()
        for member in archive
        if member.name.startswith("documentation/")
    }
RELEASED_PAGES = {name: text for name, text in RELEASED_DOCUMENTS.items() if name.endswith(".md")}

# What the release shows by a relative path in prose, or uses on a result in a notebook. Each is relative to
# `verdax`, with the parameter names that the release shows and accepts.
REFERENCES = """
agents.agent.Remembering
agents.cloning.Cloner
agents.hummingbird.roster.ship
agents.kaggriculture.network.farmer.ship
agents.kaggriculture.planner.season.plan_season rules observation
agents.training.compiled_update
arena.compare.Comparison.page
arena.courses.learn settings folder minutes
arena.curves.curves run labels
arena.diary.Diary.farms days
arena.diary.Diary.noon
arena.diary.Diary.of first second fixture
arena.diary.Diary.page
arena.diary.Diary.picture day
arena.export.exporter.export_agent agent out
arena.fixtures.recorded_fixtures
arena.flips.flips_chart comparison
arena.host.load_player name
arena.hummingbird.flights.fly bird senses levels
arena.hummingbird.flights.layouts seeds radius density
arena.hummingbird.pictures.flight_picture track
arena.hummingbird.pictures.heat_map cells
arena.pages.Page.text
arena.submissions.load_submission path time_bank
arena.towns.explained_by_shops results first
arena.towns.pinned_seeds count
arena.towns.seeds_that_gave results
envs.adapters.gymnasium.SingleEnv
envs.adapters.gymnasium.VectorEnv
envs.adapters.pettingzoo.parallel_env
envs.hummingbird.level_file.save_levels overwrite
envs.hummingbird.observation.split
envs.kaggriculture.Action weeds
envs.kaggriculture.Configuration.parse
envs.kaggriculture.Game.from_recording step
envs.kaggriculture.Recording crashes players rewards
envs.kaggriculture.actions.decode_action
envs.kaggriculture.actions.encode_action
envs.kaggriculture.catalog.SHOPS
envs.kaggriculture.check state
envs.kaggriculture.command op item amount
envs.kaggriculture.from_observations seed configuration
envs.kaggriculture.import_games paths out
envs.kaggriculture.labels.lessons
envs.kaggriculture.load_games paths verify skip
envs.kaggriculture.luck.pinned_luck
envs.kaggriculture.macro.execute
envs.kaggriculture.masks.job_mask
envs.kaggriculture.masks.order_limits
envs.kaggriculture.masks.raw_mask
envs.kaggriculture.replay games
envs.kaggriculture.reset rules seeds shops
envs.kaggriculture.state.Commands units orders
envs.kaggriculture.to_observation state player configuration
envs.kaggriculture.tokens.tokenize
""".strip().splitlines()
# The attributes that the notebooks read from the result of each function.
RESULT_ATTRIBUTES = {
    "agents.hummingbird.roster.load_birds": ["agents", "senses", "_replace"],
    "arena.export.exporter.export_agent": ["summary", "failed"],
    "arena.games.play": ["money"],
    "arena.hummingbird.summary.summarise": ["success", "intervals"],
    "envs.kaggriculture.import_games": ["summary"],
}


def parse_examples(page_text):
    return ast.parse("\n".join(re.findall(r"```python\n(.*?)```", page_text, re.DOTALL)))


def parse_notebook(notebook_text):
    cells = json.loads(notebook_text)["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return ast.parse("\n".join(source for source in sources if not source.startswith("%%")))


def is_verdax_import(node):
    return isinstance(node, ast.ImportFrom | ast.Import) and "verdax" in ast.unparse(node)


def run_verdax_imports(module):
    """Execute the imports from Verdax in the syntax tree `module`, and return the objects by name."""
    namespace = {}
    exec("\n".join(ast.unparse(node) for node in ast.walk(module) if is_verdax_import(node)), namespace)
    del namespace["__builtins__"]
    return namespace


def dump_without_verdax_imports(module):
    return [ast.dump(node) for node in module.body if not is_verdax_import(node)]


def resolve_expression(node, imported):
    """Return the object that `node` names, or None if it is not a chain of attributes of an import."""
    if isinstance(node, ast.Name):
        return imported.get(node.id)
    if isinstance(node, ast.Attribute) and (parent := resolve_expression(node.value, imported)) is not None:
        return getattr(parent, node.attr)
    return None


@pytest.mark.parametrize("name", [name for name, text in RELEASED_PAGES.items() if "```python" in text])
def test_released_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released = parse_examples(RELEASED_PAGES[name])
    imported = run_verdax_imports(released)
    current_path = ROOT / name if name == "README.md" else ROOT / "docs" / name
    current = parse_examples(current_path.read_text() if current_path.exists() else "")
    # `test_docs.py` runs the same statements on the same objects, if only the import paths differ.
    has_same_statements = dump_without_verdax_imports(released) == dump_without_verdax_imports(current)
    if not (has_same_statements and imported == run_verdax_imports(current)):
        exec(compile(released, name, "exec"), {})


@pytest.mark.parametrize("name", [name for name in RELEASED_DOCUMENTS if name.endswith(".ipynb")])
def test_released_notebook_imports_and_calls_are_valid(name):
    module = parse_notebook(RELEASED_DOCUMENTS[name])
    imported = run_verdax_imports(module)
    assert imported
    for node in ast.walk(module):
        resolve_expression(node, imported)  # raises for a missing attribute
        if isinstance(node, ast.Call) and (function := resolve_expression(node.func, imported)):
            keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            inspect.signature(function).bind(*node.args, **keywords)


def test_absolute_paths_in_released_pages_resolve():
    paths = {path for text in RELEASED_PAGES.values() for path in re.findall(r"verdax(?:\.\w+)+", text)}
    assert len(paths) > 30
    for path in sorted(paths):
        pkgutil.resolve_name(path)


@pytest.mark.parametrize("reference", REFERENCES)
def test_released_reference_resolves_with_its_parameters(reference):
    path, *parameters = reference.split()
    value = pkgutil.resolve_name(f"verdax.{path}")
    if parameters:
        assert set(parameters) <= inspect.signature(value).parameters.keys()


@pytest.mark.parametrize(("path", "attributes"), RESULT_ATTRIBUTES.items())
def test_results_have_attributes_that_notebooks_read(path, attributes):
    result_class = inspect.get_annotations(pkgutil.resolve_name(f"verdax.{path}"), eval_str=True)["return"]
    fields = {name for base in result_class.__mro__ for name in inspect.get_annotations(base)}
    assert set(attributes) <= fields | set(dir(result_class))
