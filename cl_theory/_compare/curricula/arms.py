"""The arms that a curriculum is set against, made from its own controls."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from cl_theory._core.arms import REPLAY, replayed, third_order
from cl_theory._core.pytree import identity
from cl_theory._curriculum import controls
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.lending import planned, trainer_of
from cl_theory._curriculum.prepare import check_first, check_stage
from cl_theory._curriculum.stage import Stage
from cl_theory._solvers.one_piece import AnySolver, takes_steps
from cl_theory._store.fingerprint import fingerprint
from cl_theory.tasks import Task
from cl_theory.tasks._base import innermost
from cl_theory.tasks._mixture import members
from cl_theory.tasks._tables import available_rows


class Variant(NamedTuple):
    """One form of an arm, with what sets it apart from the others."""

    curriculum: Curriculum
    settings: dict[str, float]


class Arms:
    """Knows which arms apply, and builds them for the curriculum or for a form of it with fewer rows."""

    def __init__(self, curriculum: Curriculum, solver: AnySolver, has_init: bool) -> None:
        self.solver, self.notes = solver, list[str]()
        trained = [stage for stage in curriculum if stage.examples]
        if not trained or any(stage.lends for stage in curriculum):
            raise ValueError(
                "Pass the curriculum itself, with a stage that trains. compare makes its controls."
            )
        self.stepwise = all(takes_steps(trainer_of(stage.solver, solver)) for stage in trained)
        target, same = members(curriculum.stages[-1].task)[-1], _Sameness()
        tasks = [members(stage.task) for stage in curriculum]
        self._is_target = [[same(task, target) and _same_code(task, target) for task in own] for own in tasks]
        self._has_its_rows = [[same(innermost(task), innermost(target)) for task in own] for own in tasks]
        sources = sum(bool(stage.examples) for stage in curriculum.stages[:-1])
        others = any(
            not is_target
            for stage, own in zip(curriculum, self._is_target, strict=True)
            if stage.examples
            for is_target in own
        )
        self._anchored = self.stepwise and any(not isinstance(s.mu, float) or s.mu for s in trained)
        # Stages that differ only in their shares have controls that do too, so all compile as one program.
        self._by_shares = (
            self.stepwise
            and len({(identity(own), stage.n) for own, stage in zip(tasks, curriculum, strict=True)}) == 1
            and all(
                getattr(stage.task, "shares", None) is not None and all(stage.sizes) for stage in curriculum
            )
        )
        self._sampled = any(stage.sampler is not None or stage.weights is not None for stage in trained)
        self.is_target_alone = (
            self._by_shares
            and not (self._anchored or self._sampled)
            and not _shares(curriculum.stages)[:, :-1].any()
        )
        applies = {
            "curriculum": True,
            "target_only": True,
            "mixed": sources >= 1 and self._varies(curriculum.stages),
            "replay": sources >= 1 and others,
            "reversed": sources >= 2 and self._varies(curriculum.stages[:-1]),
            "shuffled": sources >= 3 and self._varies(curriculum.stages[:-1]),
            "unanchored": self._anchored,
            # Where the sampler is all that there is, this arm would be the target alone again.
            "no_sampler": self._sampled and (sources >= 1 or others or self._anchored),
        }
        self.names = [name for name in applies if applies[name] and self._can_run(name, curriculum, has_init)]

    def build(self, name: str, curriculum: Curriculum) -> list[Variant]:
        plain = Curriculum(dataclasses.replace(stage, sampler=None, weights=None) for stage in curriculum)
        free = plain.unanchored() if self._anchored else plain
        if name == "target_only":
            # A control must lose neither by an anchor nor for the want of one.
            held = [Variant(self._target_only(plain), {"anchored": 1.0})] if self._anchored else []
            return [Variant(self._target_only(free), {"anchored": 0.0} if held else {}), *held]
        if name == "replay":
            return [Variant(self._replay(free, share), {"replay": share}) for share in REPLAY]
        makers: dict[str, Callable[[], Curriculum]] = {
            "curriculum": lambda: curriculum,
            "mixed": lambda: self._mixed(free),
            "reversed": curriculum.reversed,
            "shuffled": lambda: Curriculum(controls.reordered(curriculum.stages, third_order)),
            "unanchored": lambda: free,
            "no_sampler": lambda: plain,
        }
        return [Variant(makers[name](), {})]

    def parts(self) -> dict[str, tuple[str, str, str]]:
        """A chain of arms from the target alone to the curriculum, so that the parts add up."""

        def first_of(*names: str) -> str:
            return next(name for name in names if name in self.names)

        plain = first_of("no_sampler", "target_only" if self._sampled else "curriculum")
        free = first_of("unanchored", plain)
        mixed = first_of("mixed", free)
        parts = {"data": ("having the sources' rows", mixed, "target_only")}
        if self.stepwise:
            parts |= {"order": ("their order", free, mixed), "anchor": ("the anchor", plain, free)}
        else:  # An exact solver forgets all but its anchor, so without one there is no order.
            other = first_of("shuffled", "reversed", plain)
            parts |= {
                "order": ("their order", plain, other),
                "anchor": ("an anchor in place of pooling", other, mixed),
            }
        return parts | (
            {"sampler": ("the sampler or weights", "curriculum", plain)} if plain != "curriculum" else {}
        )

    def _varies(self, stages: Sequence[Stage]) -> bool:
        """Otherwise there is no order for a control to change."""
        if not self._by_shares or len({identity((s.solver, s.weights, s.sampler)) for s in stages}) > 1:
            return True
        return bool(np.ptp(_shares(stages), axis=0).max() > 1e-6)

    def _can_run(self, name: str, curriculum: Curriculum, has_init: bool) -> bool:
        try:
            stages = self.build(name, curriculum)[0].curriculum.stages
            check_first(stages, True if has_init else None)
            for each in planned(stages, self.solver):
                if each.stage.examples:
                    check_stage(each.stage, each.trainer)
        except ValueError as error:
            if name in ("curriculum", "target_only"):
                error.add_note(f"This was in the arm {name!r}.")
                raise
            self.notes.append(f"There is no arm {name!r}. {str(error).split('. ')[0]}.")
            return False
        return True

    def _target_only(self, curriculum: Curriculum) -> Curriculum:
        """It gets as many of the target's rows as all the stages draw, so no arm has more labels."""
        if self._by_shares:
            return self._reshared(curriculum, lambda used, _: replayed(used, self._is_target[0], 0.0))
        last, rows = (
            controls.target(curriculum.stages[-1]),
            available_rows(members(curriculum.stages[-1].task)[-1]),
        )
        if last.source is not None and rows is None and last.n == 1:
            raise ValueError("The target alone draws its task's own rows, so give the last stage an n.")
        drawn = sum(
            np.dot(stage.sizes, own) for stage, own in zip(curriculum, self._has_its_rows, strict=True)
        )
        last = dataclasses.replace(last, n=min(int(drawn), rows or int(drawn)), source=None)
        if not last.examples:
            raise ValueError(
                "No stage trains on the target, so there is no target alone to compare with. Raise n."
            )
        return Curriculum(controls.merged(curriculum.stages, last, True, None))

    def _mixed(self, curriculum: Curriculum) -> Curriculum:
        return self._reshared(curriculum, lambda used, _: used) if self._by_shares else curriculum.mixed()

    def _reshared(
        self, curriculum: Curriculum, shares: Callable[[np.ndarray, bool], np.ndarray]
    ) -> Curriculum:
        """`shares` takes the curriculum's overall shares, and whether a stage is the last."""
        steps = [trainer_of(stage.solver, self.solver).steps for stage in curriculum]
        used = np.average(_shares(curriculum.stages), axis=0, weights=steps)
        rows = [shares(used, index == len(steps) - 1) for index in range(len(steps))]
        return Curriculum(controls.with_shares(curriculum.stages, np.array(rows)))

    def _replay(self, curriculum: Curriculum, share: float) -> Curriculum:
        """Every stage draws from the same tables, by other shares, so all compile as one."""
        if self._by_shares:
            own = self._is_target[0]
            return self._reshared(curriculum, lambda used, last: replayed(used, own, share if last else 1.0))
        pooled = controls.pool(curriculum.stages, by_updates=True)
        pool = pooled.task
        assert isinstance(pool, controls.Pool)
        used = [
            flags
            for i, flags in enumerate(self._is_target)
            if curriculum.stages[i].examples or i == len(curriculum) - 1
        ]
        steps = np.array([trainer_of(solver, self.solver).steps for solver in pool.solvers])
        updates, is_target = np.asarray(pool.shares) * steps, np.concatenate(used)

        def stage(own: Stage, share: float) -> Stage:
            shares = replayed(updates, is_target, share) / steps
            task = controls.Pool(pool.tasks, shares, pool.solvers, by_updates=True)
            return dataclasses.replace(pooled, task=task, mu=own.mu, solver=own.solver, anchor=own.anchor)

        *earlier, last = curriculum
        return Curriculum(
            [*(stage(own, 1.0) if own.examples else own for own in earlier), stage(last, share)]
        )


def _same_code(one: Task, other: Task) -> bool:
    """A digest leaves out a user's functions, and the target's rows under another loss are a source."""
    return len({jax.tree.structure(one), jax.tree.structure(other)}) == 1


def _shares(stages: Sequence[Stage]) -> np.ndarray:
    given = np.stack([stage.task.shares for stage in stages])  # type: ignore[attr-defined]
    return given / given.sum(axis=1, keepdims=True)


class _Sameness:
    """Whether two tasks are equal, though they may have been made apart."""

    def __init__(self) -> None:
        self._digests: dict[Hashable, str] = {}

    def __call__(self, one: Task, other: Task) -> bool:
        return identity(one) == identity(other) or self._digest(one) == self._digest(other)

    def _digest(self, task: Task) -> str:
        if (name := identity(task)) not in self._digests:
            self._digests[name] = fingerprint({"task": task})["data"]
        return self._digests[name]
