"""The public names, signatures and flags are pinned, so that a change to them is a decision.

After one, write public_surface.txt anew with `python tests/test_public_surface.py`.
"""

import dataclasses
import inspect
import re
import types
from pathlib import Path

import typer

import cl_theory as cl
from cl_theory._cli import app

PINNED = Path(__file__).with_name("public_surface.txt")
# Users get these from the package and do not make them, so their constructors stay free.
RETURNED = (
    cl.Model,
    cl.Study,
    cl.experiments.Report,
    cl.Problem,
    cl.Update,
    cl.Solver,
    cl.Trainer,
    cl.Source,
    cl.tasks.Task,
)


def signature(function):
    found = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return re.sub(
        r"<[\w.]+ object at \w+>", "…", str(found.replace(parameters=plain, return_annotation=found.empty))
    )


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


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", "utf-8")
