import random
from statistics import fmean

import pytest

from sparkgap.core.errors import UsageError
from sparkgap.measure.compare import compare
from sparkgap.measure.stats import mcnemar, speed_ratio, t_critical
from tests.measure.scripted import Script, ScriptedServer
from tests.measure.simulation import benched, changed, verified


def noisy(seed, step_s=0.04):
    return benched(ScriptedServer(Script(step_s=step_s, jitter=0.01), seed))


def test_two_runs_of_one_server_show_no_difference():
    comparison = compare(noisy(1), noisy(2))
    assert comparison.verdict == "no difference"
    assert all(change.low < 1 < change.high for change in comparison.speeds)
    assert not comparison.replies


def test_a_planted_slowdown_of_a_tenth_is_found_where_it_is():
    comparison = compare(noisy(1), noisy(2, step_s=0.04 / 0.9))
    changes = {change.label: change for change in comparison.speeds}
    assert comparison.verdict == changes["decode overall"].verdict == "slower"
    assert changes["decode overall"].low < 0.9 < changes["decode overall"].high < 0.95
    assert changes["prefill 1K"].verdict == "no difference"


def test_a_single_round_gives_a_ratio_and_no_verdict():
    once = changed(repeats=1)
    comparison = compare(benched(Script(), once), benched(Script(step_s=0.08), once))
    assert comparison.verdict == "too few repeats"
    assert comparison.speeds[0].ratio == pytest.approx(0.5, rel=0.01)


def test_changed_replies_and_checks_are_listed():
    comparison = compare(verified(Script(), "tasks"), verified(Script(faults={"nan-on-code"}), "tasks"))
    assert comparison.verdict == comparison.score.verdict == "worse"
    assert [(change.name, change.before, change.after) for change in comparison.checks] == [("tasks", "pass", "fail")]
    assert {change.name for change in comparison.replies} == set(comparison.score.lost)
    assert {name.partition("/")[0] for name in comparison.score.lost} == {"code"}


def test_runs_with_nothing_in_common_are_refused():
    speed = benched(Script(), changed(kinds=(), repeats=1))
    for other in (verified(Script(), "stop"), benched(Script(), changed(prefill_sizes=(), repeats=1))):
        with pytest.raises(UsageError):
            compare(speed, other)


@pytest.mark.parametrize(
    ("freedom", "risk", "tabled"),
    [(1, 0.05, 12.706), (2, 0.001, 31.599), (4, 0.05, 2.776), (10, 0.01, 3.169), (120, 0.05, 1.98)],
)
def test_critical_values_match_the_tables(freedom, risk, tabled):
    assert t_critical(freedom, risk) == pytest.approx(tabled, rel=0.001)


def test_intervals_cover_the_true_ratio_as_often_as_they_claim():
    rng = random.Random(0)
    ratios = [
        speed_ratio([rng.gauss(100, 5) for _ in range(5)], [rng.gauss(90, 2) for _ in range(4)]) for _ in range(300)
    ]
    assert 0.92 < fmean(ratio.low < 0.9 < ratio.high for ratio in ratios) < 0.98


def test_a_certain_but_tiny_change_counts_as_drift():
    assert speed_ratio([100, 100, 100], [102, 102, 102]).verdict == "no difference"


def test_mcnemar_matches_the_binomial():
    assert (mcnemar(0, 0), mcnemar(3, 3), mcnemar(6, 0), mcnemar(1, 9)) == (1, 1, 2 / 64, 22 / 1024)
