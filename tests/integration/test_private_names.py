"""Lightning's private names stay in integration/, at the version that its contracts test."""

import ast
import re
from pathlib import Path

import lightning
import torch

import lit_rl

PACKAGE = Path(lit_rl.__file__).parent


def test_no_other_file_uses_a_private_name_of_lightnings():
    theirs = "".join(path.read_text(encoding="utf-8") for path in Path(lightning.__file__).parent.rglob("*.py"))
    private = set(re.findall(r"(?:self\.|def )(_[a-z]\w+)", theirs)) - set(dir(torch.nn.Module()))
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "integration"]
    nodes = [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    own = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {
        n.attr
        for _, n in nodes
        if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"
    }
    used = {(path.name, node.attr) for path, node in nodes if isinstance(node, ast.Attribute)}
    assert not {(file, name) for file, name in used if name in (private - own) | {"fit_loop", "epoch_loop"}}


def test_lightning_is_bounded_at_the_minor_version_that_is_tested():
    major, minor = map(int, lightning.__version__.split(".")[:2])
    assert re.search(rf'"lightning>=[\d.]+,<{major}\.{minor + 1}"', (PACKAGE.parent / "pyproject.toml").read_text())
