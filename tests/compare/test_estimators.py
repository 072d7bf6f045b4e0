import numpy as np
import pandas as pd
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


@pytest.mark.parametrize("loss", [None, "squared", "softmax"])
def test_a_binary_classifiers_one_row_of_coefficients_gives_its_scores(loss):
    x = np.random.default_rng(0).normal(size=(120, 3))
    fitted = CurriculumClassifier(loss=loss).fit(x, x[:, 0] > 0.5)
    assert (fitted.coef_.shape, fitted.intercept_.shape) == ((1, 3), (1,))
    scores = x @ fitted.coef_[0] + fitted.intercept_
    np.testing.assert_allclose(scores, fitted.decision_function(x), rtol=1e-3, atol=1e-3)
    assert ((scores > 0) == fitted.predict(x)).all()


def test_the_last_stage_of_the_order_is_the_target():
    rng = np.random.default_rng(0)
    x, stages = rng.normal(size=(120, 3)), np.tile(["old", "new"], 60)
    y = np.where(stages == "new", 2, -2) * x[:, 0] + 0.1 * rng.normal(size=120)
    model = CurriculumRegressor(order=["old", "new"])
    assert model.fit(x, y, stages).coef_ == pytest.approx([2, 0, 0], abs=0.1)
    turned = clone(model).set_params(order=["new", "old"])
    assert turned.fit(x, y, stages).coef_ == pytest.approx([-2, 0, 0], abs=0.1)
    with pytest.raises(ValueError, match="Pass order="):
        CurriculumRegressor().fit(x, y, np.tile(["Oslo", "Lima"], 60))
    with pytest.raises(ValueError, match="lacks"):
        CurriculumRegressor(order=["old"]).fit(x, y, stages)

    pipeline, given = make_pipeline(StandardScaler(), model), {"curriculumregressor__stages": stages}
    assert cross_val_score(pipeline, x, 2 * x[:, 0], cv=2, params=given).min() > 0.99


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (["2", "9", "10"], object),
        (["easy", "medium", "hard"], object),
        (["Nov", "Dec", "Jan"], object),
        (["2023-12-31", "2024-01-09", "2024-02-01"], "datetime64[s]"),
        (["easy", "medium", "hard"], pd.CategoricalDtype(["easy", "medium", "hard"], ordered=True)),
    ],
)
def test_stages_are_sorted_as_people_would(names, kind):
    x, stages = np.random.default_rng(0).normal(size=(120, 3)), pd.Series(names[::-1] * 40).astype(kind)
    assert [name[:10] for name in CurriculumRegressor().fit(x, x[:, 0], stages).model_.stages] == names
    with pytest.raises(ValueError, match="one row"):
        CurriculumRegressor().fit(x[:4], x[:4, 0], stages[:4])
