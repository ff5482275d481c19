"""The benchmarks are run by hand, so only this notices when one no longer imports."""

import ast
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FILES = sorted([*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("testbed/*.py")])
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in FILES
    if path.parent.name != "testbed" and path.stem != "__init__"
]


@pytest.mark.parametrize("module", MODULES)
def test_a_benchmark_imports(module):
    importlib.import_module(module)


def imported(path):
    """Yield the first part of each module's name, also where a function imports it."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_neither_benchmarks_nor_the_testbed_import_from_the_tests():
    forbidden = {"tests", *(path.stem for path in ROOT.glob("tests/**/*.py"))}
    assert not [(path, name) for path in FILES for name in imported(path) if name in forbidden]
