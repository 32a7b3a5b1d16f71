"""Resolving agent names to files."""

import pytest

from verdax.agents.kaggriculture.roster import find_agent_path


@pytest.mark.parametrize("template", ["{}", "script:{}", "knn:{}:label", "knn+0:{}:label:with:colons"])
def test_find_agent_path_returns_existing_path_with_colon(tmp_path, template):
    path = tmp_path / "a:b"
    assert find_agent_path(template.format(path)) is None
    path.touch()
    assert find_agent_path(template.format(path)) == path
