import dataclasses
import re

import pytest
from simulated import whole

from cl_theory._compare.study import study_of


def test_the_report_has_its_charts_and_users_text_stays_text():
    hostile = '<script>"x"</script>\x1b[2J[bold]'
    runs = whole(source=hostile)
    study = study_of(
        dataclasses.replace(runs, metric=hostile, arms=runs.arms | {hostile: runs.arms["mixed"]})
    )
    page = study.to_html()
    assert {"why", "curves", "forgetting", "arms", "tuning", "shares"} <= set(re.findall(r'id="(\w+)"', page))
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "\x1b" not in str(study)


def test_the_charts_put_the_scores_and_the_stages_where_their_axes_say():
    study = study_of(whole())
    first = re.search(r"<figure>.*?</figure>", study.to_html(), re.DOTALL)[0]
    (low, one), (high, other), *_ = (
        map(float, tick) for tick in re.findall(r'top: ([\d.]+)%">([\d.]+)<', first)
    )
    x, y = map(float, re.search(r'<polyline class="ours" points="[^"]* ([^"]+)"', first)[1].split(","))
    assert x == 100
    assert one + (y - low) * (other - one) / (high - low) == pytest.approx(
        study.arms["curriculum"].mean, abs=1e-3
    )
    assert re.findall(r'class="rule" x1="([\d.]+)"', first) == ["40.0", "70.0"]
