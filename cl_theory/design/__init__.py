"""Designing a curriculum: which tasks, in which order, with how many examples and which μ."""

from cl_theory.design._allocation import allocate
from cl_theory.design._curriculum import curriculum, source_scores
from cl_theory.design._difficulty import held_out_losses, learning_times, teacher_losses
from cl_theory.design._gradient import Tuned, tune
from cl_theory.design._influence import influence
from cl_theory.design._order import Order, best_order
from cl_theory.design._pacing import paced
from cl_theory.design._pilot import choose_mu
from cl_theory.design._ramp import ramp
from cl_theory.design._search.api import search
from cl_theory.design._search.found import Found

__all__ = [
    "Found",
    "Order",
    "Tuned",
    "allocate",
    "best_order",
    "choose_mu",
    "curriculum",
    "held_out_losses",
    "influence",
    "learning_times",
    "paced",
    "ramp",
    "search",
    "source_scores",
    "teacher_losses",
    "tune",
]
