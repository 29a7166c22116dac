"""The search, on a stand-in engine whose speed and soundness follow from its settings."""

from dataclasses import dataclass, field

import pytest

from sparkgap.core.errors import SparkgapError
from sparkgap.measure.report.changes import tuning_page
from sparkgap.measure.tune import Search, open_journal
from tests.measure.scripted import Script, ScriptedServer
from tests.measure.simulation import benched, changed, verified

START = {"draft": "2", "batch": "512"}
SPACE = {"draft": ["1", "2", "4", "8", "99"], "batch": ["512", "513", "2048"]}
BEST = {"draft": "4", "batch": "2048"}
WORKLOAD = changed(kinds=("prose",), streams=(1,), reply_tokens=17, prefill_sizes=(256,))
LAUNCH_S = 600


@dataclass
class ScriptedRig:
    """A draft of 8 is the fastest but answers wrongly, and one of 99 does not start."""

    wrongly: dict = field(default_factory=lambda: {"faults": {"wrong"}})
    lucky: dict[int, float] = field(default_factory=dict)  # launch number: speed-up
    mishaps: dict[int, BaseException] = field(default_factory=dict)
    launch_s: dict[str, float] = field(default_factory=dict)  # by batch, where it is not LAUNCH_S
    launches: list[dict] = field(default_factory=list)
    serving: dict | None = None

    def launch(self, settings):
        self.serving = None
        self.launches.append(settings)
        if mishap := self.mishaps.get(len(self.launches)):
            raise mishap
        if settings["draft"] == "99":
            raise SparkgapError("rank 0 exited.", detail="the draft is too long")
        self.serving = settings

    def clock(self):
        return sum(self.launch_s.get(settings["batch"], LAUNCH_S) for settings in self.launches)

    def server(self):
        script = Script(
            step_s=0.04 / self.lucky.get(len(self.launches), 1),
            tokens_per_step=int(self.serving["draft"]),
            prefill_tok_s=int(self.serving["batch"]),
            jitter=0.01,
            **(self.wrongly if self.serving["draft"] == "8" else {}),
        )
        return ScriptedServer(script, seed=len(self.launches))

    def bench(self):
        return benched(self.server(), WORKLOAD)

    def verify(self):
        return verified(self.server(), "answers")


@pytest.fixture
def tune(tmp_path):
    def run(rig, space=SPACE, budget_s=10**6, running=START, subject="recipe"):
        path = tmp_path / "journal.json"
        return Search(rig, open_journal(path, subject, running, print), path, print, rig.clock).run(space, budget_s)

    return run


def verdicts(tuning):
    return {f"{decision.setting}={decision.value}": decision.verdict for decision in tuning.decisions}


def test_the_planted_best_is_found_and_a_faster_wrong_one_rejected(tune):
    rig = ScriptedRig()
    tuning = tune(rig)
    assert verdicts(tuning) == {
        "draft=1": "slower",
        "draft=4": "kept",
        "draft=8": "wrong",
        "draft=99": "failed",
        "batch=513": "no difference",
        "batch=2048": "kept",
    }
    assert rig.serving == tuning.best == BEST
    assert tuning.finished
    assert tuning.gain == pytest.approx((2 * 4) ** 0.5, rel=0.03)


def test_losing_one_known_answer_is_enough_to_reject_a_setting(tune):
    (decision,) = tune(ScriptedRig(wrongly={"weak": True}), {"draft": ["8"]}).decisions
    assert decision.verdict == "wrong"
    assert "2 + 2" in decision.reason


def test_a_candidate_that_cannot_run_the_whole_workload_is_not_compared(tune):
    assert verdicts(tune(ScriptedRig(wrongly={"context": 200}), {"draft": ["8"]})) == {"draft=8": "failed"}


def test_the_time_of_each_restart_is_shown_and_decides_nothing(tune):
    tuning = tune(ScriptedRig(launch_s={"513": 66, "2048": 900}), {"batch": ["513", "2048"]})
    assert verdicts(tuning) == {"batch=513": "no difference", "batch=2048": "kept"}
    table = next(tuning_page(tuning))
    assert [row[table.header.index("Restart s")].text for row in table.rows] == ["66 against 600", "900 against 600"]


def test_trying_only_the_value_in_use_says_so(tune, capsys):
    assert not tune(ScriptedRig(), {"draft": ["2"]}).decisions
    assert "draft=2 is in use already" in capsys.readouterr().out


def test_the_control_runs_between_candidates(tune):
    rig = ScriptedRig()
    tune(rig, {"batch": ["510", "511"]})
    assert [settings["batch"] for settings in rig.launches[:5]] == ["512", "510", "512", "511", "512"]


@pytest.mark.parametrize("lucky", [{2: 1.5}, {2: 1.5, 3: 1.5, 4: 1.5}], ids=["one lucky launch", "the machine sped up"])
def test_a_gain_that_is_not_the_settings_doing_is_not_kept(tune, lucky):
    assert verdicts(tune(ScriptedRig(lucky=lucky), {"batch": ["513"]})) == {"batch=513": "no difference"}


def test_the_budget_holds_and_the_next_run_goes_on_where_it_ended(tune):
    first, second, whole = ScriptedRig(), ScriptedRig(), ScriptedRig()
    cut = tune(first, budget_s=7 * LAUNCH_S)
    assert not cut.finished
    assert len(first.launches) <= 7
    assert first.serving == cut.best == START | {"draft": "4"}
    resumed = tune(second, running=cut.best)
    assert (resumed.baseline, resumed.best, verdicts(resumed)) == (START, BEST, verdicts(tune(whole)))
    assert len(first.launches) + len(second.launches) == len(whole.launches) + 1


def test_trials_of_another_recipe_are_neither_reused_nor_lost(tune):
    decided = tune(ScriptedRig(), budget_s=7 * LAUNCH_S).decisions
    assert not tune(ScriptedRig(), budget_s=LAUNCH_S, subject="another").decisions
    assert tune(ScriptedRig(), budget_s=0).decisions == decided != ()


@pytest.mark.parametrize("mishap", [KeyboardInterrupt(), SparkgapError("a node is gone.")])
def test_an_interruption_leaves_the_best_verified_settings_serving(tune, mishap):
    rig = ScriptedRig(mishaps={8: mishap})
    with pytest.raises(type(mishap)):
        tune(rig)
    assert rig.serving == START | {"draft": "4"}


def test_a_winner_that_will_not_start_again_gives_way_to_the_old_settings(tune):
    rig = ScriptedRig(mishaps={5: SparkgapError("out of memory.")})
    tuning = tune(rig, {"draft": ["4"]})
    assert rig.serving == tuning.best == START
    assert tuning.gain == 1
