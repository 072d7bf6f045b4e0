"""Measuring the (r, α) condition.

The pointwise radius r(w; α) is the distance from w to the nearest v whose excess risk on the target is at
most α times w's on the source. The paper's r is its supremum over all w, which is usually infinite. The
proofs need the condition only at the anchors that a curriculum really reaches.
"""

from cl_theory.transfer._estimate import RadiusEstimate, estimate_radius
from cl_theory.transfer._pointwise import Interval, bootstrap_radius, radius, radius_matrix, rms_radius
from cl_theory.transfer._search import Radius
from cl_theory.transfer._stages import Movement, StageMatrix, movement, stage_matrix
from cl_theory.transfer._worst_case import Counterexample, GlobalRadius, counterexample, global_radius

__all__ = [
    "Counterexample",
    "GlobalRadius",
    "Interval",
    "Movement",
    "Radius",
    "RadiusEstimate",
    "StageMatrix",
    "bootstrap_radius",
    "counterexample",
    "estimate_radius",
    "global_radius",
    "movement",
    "radius",
    "radius_matrix",
    "rms_radius",
    "stage_matrix",
]
