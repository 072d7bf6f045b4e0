"""The folder that `cl-theory search` writes. It replaces only what the same settings and files gave."""

from pathlib import Path

import cl_theory as cl
from cl_theory._core.parameters import Params
from cl_theory._runtime.files import writable_folder

MODEL = "model"


class Results:
    """`digest` stands for the settings and the files. Each digest keeps its own runs."""

    def __init__(self, folder: Path, digest: str, force: bool) -> None:
        folder = writable_folder(folder)
        self.schedule, self.model, self.report = (
            folder / "schedule.json",
            folder / MODEL,
            folder / "report.html",
        )
        self.runs = folder / "runs" / digest
        self._mark = self.runs / "delivered"  # Only the runs that gave the folder's results have it.
        taken = [path for path in (self.schedule, self.model, self.report) if path.exists()]
        if taken and not force and not self._mark.exists():
            raise ValueError(
                f"{taken[0]} already exists, from other files or settings. Choose another --out, or pass "
                "--force to replace it."
            )
        self._is_empty = not taken

    def rate_factor(self) -> float:
        """What an earlier judging of the same order chose."""
        is_own = self._mark.exists() and self.schedule.exists()
        return (cl.Schedule.load(self.schedule).rate_factor or 1.0) if is_own else 1.0

    def save(self, model: cl.models.LanguageModel, params: Params, schedule: cl.Schedule) -> None:
        """Other results stay whole until the model, which takes the most space, is written."""
        if self._is_empty:
            self._claim()
        model.save(params, self.model)
        if not self._mark.exists():
            self.report.unlink(missing_ok=True)
        schedule.save(self.schedule)
        self._claim()

    def _claim(self) -> None:
        for mark in set(self.runs.parent.glob("*/delivered")) - {self._mark}:
            mark.unlink()
        self._mark.touch()
