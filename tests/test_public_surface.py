"""Programs written against a release must keep working, so its names, signatures and flags are pinned.

released/ holds each release's list, which is never rewritten. public_surface.txt is today's: after adding a
name or an optional argument, write it anew with `python tests/test_public_surface.py`.
"""

import ast
import dataclasses
import hashlib
import inspect
import types
from pathlib import Path

import pytest
import typer

import cl_theory as cl
from cl_theory._cli import app

PINNED = Path(__file__).with_name("public_surface.txt")
# Git's name for the list in each release's own commit: git rev-parse 6ae0127:tests/public_surface.txt.
RELEASES = {"6ae0127": "3f4c1d06d9744693e51bf27671269c0dc6c91683"}
# Users get these from the package and do not make them, so their constructors stay free.
RETURNED = (cl.Model, cl.Study, cl.experiments.Report, cl.Solver, cl.tasks.Task)


def signature(function):
    found = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return str(found.replace(parameters=plain, return_annotation=found.empty))


def members(kind, name):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("cl_theory")]
    fields = [field.name for field in dataclasses.fields(kind)] if kind in RETURNED[:3] else []
    for member in sorted({*fields, *(member for base in ours for member in vars(base))}):
        value = getattr(kind, member, None)
        if member.startswith("_") or (member.startswith("set_") and member.endswith("_request")):
            continue
        if member in fields or isinstance(value, property):
            yield f"{name}.{member}"
        elif inspect.isroutine(value):
            yield f"{name}.{member}{signature(value)}"


def names(module, prefix):
    for name in module.__all__:
        value, name = getattr(module, name), f"{prefix}.{name}"
        if isinstance(value, types.ModuleType):
            yield from names(value, name)
        elif not isinstance(value, type):
            yield name + signature(value)
        else:
            yield (
                name
                if value in RETURNED or issubclass(value, Exception)
                else name + signature(value.__init__ if "__init__" in vars(value) else value)
            )
            yield from members(value, name)


def flags():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        for option in command.params:
            spelling = "/".join([*option.opts, *option.secondary_opts])
            default = "" if option.required or option.default is None else f"={option.default}"
            yield " ".join(filter(None, ["cl-theory", name, spelling + default]))


def surface():
    return [*names(cl, "cl"), *names(cl.estimators, "cl.estimators"), *flags()]


def test_the_public_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text("utf-8").splitlines()


def parameters(line):
    """Each one's name, kind and default, in order."""
    found = ast.parse(f"def f{line[line.index('(') :]}: pass").body[0].args
    positional = [*found.posonlyargs, *found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults
    listed = [
        (each, place, default) for place, (each, default) in enumerate(zip(positional, defaults, strict=True))
    ]
    listed += [
        (each, "keyword", default) for each, default in zip(found.kwonlyargs, found.kw_defaults, strict=True)
    ]
    listed += [(each, "rest", ast.Constant(())) for each in (found.vararg, found.kwarg) if each]
    return {each.arg: (kind, default and ast.unparse(default)) for each, kind, default in listed}


def breaks(released, today):
    """The released lines that today's do not honour."""
    signatures = {line.partition("(")[0]: line for line in today if "(" in line}

    def honoured(line):
        if line in today or (now := signatures.get(line.partition("(")[0])) is None or "(" not in line:
            return line in today
        old, new = parameters(line), parameters(now)
        kept = all(
            name in new and kind in (new[name][0], "keyword") and default in (new[name][1], None)
            for name, (kind, default) in old.items()
        )
        return kept and all(default for name, (_, default) in new.items() if name not in old)

    return [line for line in released if not honoured(line)]


@pytest.mark.parametrize("release", RELEASES)
def test_all_that_was_released_still_holds(release):
    listed = (PINNED.parent / "released" / f"{release}.txt").read_text("utf-8")
    assert (
        hashlib.sha1(b"blob %d\0%b" % (len(listed.encode()), listed.encode())).hexdigest()
        == RELEASES[release]
    )
    assert breaks(listed.splitlines(), surface()) == []
    commands = {line.split()[1] for line in listed.splitlines() if line.startswith("cl-theory ")}
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            assert (
                not (option.required and name in commands) or f"cl-theory {name} {option.opts[0]}\n" in listed
            )


@pytest.mark.parametrize(
    ("today", "broken"),
    [
        ("cl.f(a, b=1, d=0, *, c=2, e=3)", False),
        ("cl.f(a=0, b=1, c=2)", False),
        ("cl.g(a, b=1, *, c=2)", True),
        ("cl.f(a, b=2, *, c=2)", True),
        ("cl.f(x, b=1, *, c=2)", True),
        ("cl.f(a, d=0, b=1, *, c=2)", True),
        ("cl.f(a, *, b=1, c=2)", True),
        ("cl.f(a, b=1)", True),
        ("cl.f(a, b=1, *, c=2, e)", True),
    ],
)
def test_the_check_tells_a_break_from_an_addition(today, broken):
    assert bool(breaks(["cl.f(a, b=1, *, c=2)"], [today])) == broken
    assert breaks(["cl-theory show --json=False"], ["cl-theory show --json=True"])


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", "utf-8")
