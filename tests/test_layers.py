"""Imports point one way. docs/contributing.md has the same table, with each package's job."""

import ast
from pathlib import Path

from commands import ROOT

import cl_theory as cl

PACKAGE = Path(cl.__file__).parent
# A package may import only from the rows before its own.
ROWS = [
    "_version",
    "_core",
    "_runtime",
    "losses _convex optim models samplers data _tables",
    "attacks",
    "tasks",
    "bounds _solvers",
    "_curriculum",
    "_store",
    "_sweep _train",
    "transfer",
    "design _analysis",
    "plot _compare",
    "estimators",
    "__init__",
    "experiments",
    "_cli",
]
RANK = {name: rank for rank, row in enumerate(ROWS) for name in row.split()}


def imported(node):
    """The top-level packages that a module needs when it runs, imports inside functions included."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0, "Write imports in full."
        names = [f"{node.module}.{name}" for name in names]
    for root, inner, *_ in (f"{name}.".split(".") for name in names):
        if root == "cl_theory":
            yield inner if inner in RANK else "__init__"
    for child in ast.iter_child_nodes(node):
        yield from imported(child)


def upward(package, source):
    return sorted({name for name in imported(ast.parse(source)) if RANK[name] >= RANK[package]} - {package})


def test_every_module_imports_only_from_the_layers_below_it():
    files = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert set(files.values()) == set(RANK)
    found = {str(path): upward(package, path.read_text("utf-8")) for path, package in files.items()}
    assert {path: names for path, names in found.items() if names} == {}


def test_the_check_sees_each_way_to_import():
    source = (
        "import cl_theory as cl\nfrom cl_theory import design, _core\ndef f():\n import cl_theory._sweep.api"
    )
    assert upward("tasks", source) == ["__init__", "_sweep", "design"]


def test_the_sample_for_an_accelerator_names_real_tests_from_every_folder():
    named = [line.split("::") for line in (ROOT / "tests/sample.txt").read_text().splitlines()]
    assert [name for path, name in named if f"def {name}(" not in (ROOT / path).read_text("utf-8")] == []
    assert {(ROOT / path).parent for path, _ in named} == {p.parent for p in ROOT.glob("tests/*/test_*.py")}
