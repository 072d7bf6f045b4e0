"""Settings for the site, which `make docs` builds."""

import re

import cl_theory

project, release = "cl-theory", cl_theory.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", "cl-theory", False
default_role = "code"
myst_heading_anchors = 3
smartquotes = False  # They would turn a flag's two hyphens into a dash.
autodoc_default_options = {"members": True, "exclude-members": "set_fit_request, set_score_request"}
autodoc_member_order, autodoc_typehints, autodoc_inherit_docstrings = "bysource", "none", False
napoleon_use_ivar, toc_object_entries_show_parents = True, "hide"


def skip(app, what, name, member, *_):
    """A named tuple's fields are described by its own docstring."""
    return type(member).__name__ == "_tuplegetter" or None


def link(app, what, name, member, options, lines):
    """Docstrings write their links as Markdown does, which reads well in `help` too."""
    lines[:] = [re.sub(r"\[([^][]+)\]\((https?://\S+?)\)", r"`\1 <\2>`__", line) for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", link)
    app.connect("autodoc-skip-member", skip)
