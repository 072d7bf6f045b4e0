"""Tasks: where a stage's examples come from, and how its solution is scored."""

from cl_theory._core.parameters import Variables
from cl_theory.tasks._adversarial import Adversarial
from cl_theory.tasks._base import Score, Task
from cl_theory.tasks._dataset import Dataset
from cl_theory.tasks._from_loss import FromLoss
from cl_theory.tasks._gaussian_mixture import GaussianMixture
from cl_theory.tasks._linear_regression import LinearRegression
from cl_theory.tasks._mixture import Mixture
from cl_theory.tasks._network import Network
from cl_theory.tasks._scoring import RowScores
from cl_theory.tasks._self_labelled import SelfLabelled
from cl_theory.tasks._sphere_regression import SphereRegression
from cl_theory.tasks._text.task import Text

__all__ = [
    "Adversarial",
    "Dataset",
    "FromLoss",
    "GaussianMixture",
    "LinearRegression",
    "Mixture",
    "Network",
    "RowScores",
    "Score",
    "SelfLabelled",
    "SphereRegression",
    "Task",
    "Text",
    "Variables",
]
