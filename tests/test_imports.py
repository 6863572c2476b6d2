"""Imports point one way, with no cycle between files or packages."""

import ast
import sys
from graphlib import TopologicalSorter

import pytest

from tests.workspaces import CHECKOUT, run_command

PACKAGES = ("daer_core", "assets", "pipelines")
MODULES = {
    ".".join(path.relative_to(CHECKOUT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in (CHECKOUT / package).rglob("*.py")
}


def list_imports(module):
    """Those inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("daer_core", {"assets", "pipelines", "dagster", "dvc"}),
        ("assets", {"pipelines", "dvc"}),
    ],
)
def test_imports_point_one_way(package, forbidden):
    for module in (module for module in MODULES if module.split(".")[0] == package):
        assert not {name.split(".")[0] for name in list_imports(module)} & forbidden, module


@pytest.mark.parametrize("depth", [2, 3, None], ids=["packages", "subpackages", "files"])
def test_there_is_no_import_cycle(depth):
    def get_unit(module):
        return ".".join(module.split(".")[:depth])

    graph = {get_unit(module): set() for module in MODULES}
    for module in MODULES:
        imported = {get_unit(name) for name in list_imports(module) if name in MODULES}
        graph[get_unit(module)] |= imported - {get_unit(module)}
    assert any(graph.values())
    # This raises CycleError, with the cycle.
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


def test_shared_code_imports_no_concrete_task():
    for module in MODULES:
        if module.startswith("daer_core.") and not module.startswith("daer_core.tasks"):
            assert not any(name.startswith("daer_core.tasks") for name in list_imports(module))


def test_listing_seeds_imports_no_torch():
    code = "import sys, daer_core.tasks.listing; print('torch' in sys.modules)"
    assert run_command(CHECKOUT, sys.executable, "-c", code).stdout == "False\n"
