import doctest
import importlib
import operator
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from commands import ROOT, invoke

import cl_theory as cl

PAGES = [
    pytest.param(page, marks=[pytest.mark.optimised] * (page.name == "README.md"))  # Its sweep is long.
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]
# How many examples each module's source holds.
EXAMPLES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): count
    for path in sorted(ROOT.glob("cl_theory/**/*.py"))
    if (count := len(re.findall(r"^ *>>> ", path.read_text("utf-8"), re.M)))
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_on_a_page_run_in_order(page, tmp_path, monkeypatch, needs):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        for module in re.findall(r"^import (datasets|grain|torch)$", block, re.M):
            needs(module)
        exec(compile(block, page.name, "exec"), names)
    if page.name == "README.md":
        assert names["results"].sizes["seed"] == 10_000
        assert (names["gain"]["high"].sel(arm="curriculum") < 0).all()


def test_the_sweep_file_on_its_page_runs_and_is_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "stores.md").read_text("utf-8")
    Path("experiment.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    swept, shown = (invoke(*line.split()) for line in re.findall(r"^\$ cl-theory (.*)", page, re.M))
    assert swept.exit_code == 0, swept.output
    assert "64 of 64 seeds, finished" in shown.stdout


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_in_docstrings_print_what_they_show(name):
    names = {"cl": cl, "jax": jax, "jnp": jnp, "optax": optax}
    found = doctest.DocTestFinder().find(importlib.import_module(name), extraglobs=names)
    # doctest passes over a docstring that a decorator hides, or whose owner names another module.
    assert sum(len(each.examples) for each in found) == EXAMPLES[name]
    assert sum(doctest.DocTestRunner().run(each).failed for each in found) == 0


def test_the_docs_name_only_functions_tests_and_files_that_exist():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        for name in re.findall(r"`cl\.([\w.]+)", text):
            operator.attrgetter(name)(cl)
        for name in re.findall(r"`(test_\w+)`", text):
            assert f"def {name}(" in tests
        for link in re.findall(r"\]\(([\w/.-]+)[#)]", text):
            assert (page.parent / link).exists(), link
