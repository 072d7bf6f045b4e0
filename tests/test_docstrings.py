"""Every public name has a full docstring. test_docs.py runs the examples in them."""

import doctest
import inspect
import re
import types

import pytest

import cl_theory as cl

# These take minutes, or need other hosts or a download.
MAY_SKIP = ("cl.experiments.", "cl.connect", "cl.data.load")


def public(module, prefix):
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, types.ModuleType):
            yield from public(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value


PUBLIC = dict([*public(cl, "cl"), *public(cl.estimators, "cl.estimators")])


def section(doc, heading):
    """The indented text under a heading."""
    found = re.search(rf"^{heading}:\n((?:(?: +.*)?\n)*)", doc + "\n", re.MULTILINE)
    return found[1].rstrip() if found else ""


def described(doc, heading):
    entries = re.findall(r"^    \**(\w+(?:, \w+)*): \S", section(doc, heading), re.MULTILINE)
    return [name for entry in entries for name in entry.split(", ")]


def arguments(value):
    if isinstance(value, type) and (issubclass(value, Exception) or getattr(value, "_is_protocol", False)):
        return []
    # An NNX module's own signature is that of its metaclass.
    function = value.__init__ if "__init__" in vars(value) else value
    return [name for name in inspect.signature(function).parameters if name != "self" and name[0] != "_"]


def methods(kind):
    """Public methods and properties, with those inherited from our own classes."""
    for base in kind.__mro__:
        if base is kind or base.__module__.startswith("cl_theory"):
            for name in vars(base):
                member = getattr(kind, name) if name[0] != "_" and hasattr(kind, name) else None
                if inspect.isroutine(member) or isinstance(member, property):
                    yield name, member


def faults(value, may_skip=False):
    doc, names = inspect.cleandoc(value.__doc__ or ""), arguments(value)
    found = [] if re.match(r"[^\s>].*\.(\n\n|$)", doc) else ["no summary of one line"]
    listed = described(doc, "Args") + described(doc, "Attributes")
    found += [f"{name} is not described" for name in names if name not in listed]
    found += [f"{name} is no argument" for name in described(doc, "Args") if name not in names]
    if isinstance(value, type):
        found += [
            f"{name} has no docstring" for name, each in dict(methods(value)).items() if not each.__doc__
        ]
    elif inspect.signature(value).return_annotation is not None and not section(doc, "Returns"):
        found.append("no Returns")
    examples = doctest.DocTestParser().get_examples(section(doc, "Example"))
    if not examples:
        found.append("no example")
    if not may_skip and any(example.options.get(doctest.SKIP) for example in examples):
        found.append("an example is skipped")
    return found


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_full_docstring(name):
    assert faults(PUBLIC[name], name.startswith(MAY_SKIP)) == []


def test_the_check_reaches_the_submodules():
    assert {"cl.solve", "cl.tasks.Dataset", "cl.bounds.smooth", "cl.samplers.Mixer"} <= PUBLIC.keys()


def test_the_check_finds_each_fault_of_a_function():
    def bare(x): ...

    def careless(x, scale, **options) -> float:
        """Scale `x` by `scale`.

        Args:
            x: A number.
            factor: Its old name.

        Example:
            >>> careless(1, 2)  # doctest: +SKIP
        """

    assert faults(bare) == ["no summary of one line", "x is not described", "no Returns", "no example"]
    assert faults(careless) == [
        "scale is not described",
        "options is not described",
        "factor is no argument",
        "no Returns",
        "an example is skipped",
    ]


def test_the_check_finds_each_fault_of_a_class():
    class Careless:
        """A size."""

        def __init__(self, size): ...

        def grow(self): ...

        @property
        def area(self): ...

    expected = ["size is not described", "grow has no docstring", "area has no docstring", "no example"]
    assert faults(Careless) == expected
