import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from cl_theory.estimators import CurriculumClassifier, CurriculumRegressor


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", [CurriculumRegressor(), CurriculumClassifier()], ids=repr)
def test_scikit_learns_own_checks_pass(estimator):
    assert sum(check["status"] == "passed" for check in check_estimator(estimator)) > 40


def test_the_last_stage_of_the_order_is_the_target():
    rng = np.random.default_rng(0)
    x, stages = rng.normal(size=(120, 3)), np.tile(["old", "new"], 60)
    y = np.where(stages == "new", 2, -2) * x[:, 0] + 0.1 * rng.normal(size=120)
    model = CurriculumRegressor(order=["old", "new"])
    assert model.fit(x, y, stages).coef_ == pytest.approx([2, 0, 0], abs=0.1)
    assert clone(model).set_params(order=None).fit(x, y, stages).coef_ == pytest.approx([-2, 0, 0], abs=0.1)
    with pytest.raises(ValueError, match="lacks"):
        CurriculumRegressor(order=["old"]).fit(x, y, stages)

    pipeline, given = make_pipeline(StandardScaler(), model), {"curriculumregressor__stages": stages}
    assert cross_val_score(pipeline, x, 2 * x[:, 0], cv=2, params=given).min() > 0.99
