"""Who may import whom. Imports inside functions and under TYPE_CHECKING count."""

import ast
from graphlib import CycleError, TopologicalSorter

import grimp
import pytest

from tests.support.processes import ROOT


def imports_of(path):
    """Yield the dotted name of all that a file imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_package_has_no_import_cycle():
    graph = grimp.build_graph("lit_rl", cache_dir=None)
    assert graph.direct_import_exists(importer="lit_rl.modules.base", imported="lit_rl.errors")
    try:
        TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in graph.modules}).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_test_module_is_imported():
    files = list((ROOT / "tests").rglob("*.py"))
    names = {path.stem for path in files if path.stem.startswith("test_")} | {"conftest"}
    assert [(path.name, name) for path in files for name in imports_of(path) if names & set(name.split("."))] == []
