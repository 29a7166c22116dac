import asyncio
from dataclasses import replace

import pytest

from sparkgap.checks.rules import preparation
from sparkgap.cli.prepare import consent
from sparkgap.cli.terminal import TerminalUi
from sparkgap.cluster.facts import Disk, Image
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy.survey import survey_stock_sparks
from sparkgap.plan.jobs import jobs
from sparkgap.plan.planner import make_plan

START = 'engine = "command"\ndocker_image = "a/b:1"\nrequired_nodes = 2\nargs = ["run", "{engine_port}", "{out}"]\n'
STEP = '[steps.out]\nrun = [["make", "{out}"]]\n'


@pytest.fixture
def survey(write):
    def survey(text, *assignments, **facts):
        found = asyncio.run(survey_stock_sparks(LaunchSpec.of(Request.of(write(START + text), list(assignments))), 2))
        return replace(found, nodes=[replace(node, facts=node.facts.model_copy(update=facts)) for node in found.nodes])

    return survey


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[steps.out]\ntitle = 'x'", "does nothing"),
        ("[steps.out]\nrun = [['make', '{later}']]\n[steps.later]\nrun = [['x']]", "unknown placeholder `{later}`"),
        ("[steps.out]\nrun = [['make', '{engine_port}']]", "unknown placeholder"),
        ("[steps.out]\nrun = ['make']", "wrong value"),
        ("[steps.out]\nstart_from = ['model']", "not the model, an input or an earlier step"),
        (STEP + "makes = ['/etc/passwd']", "inside the step's folder"),
        (STEP + "[inputs.port]\nhub = 'a/b'", "`port` cannot name a folder"),
        (STEP + "[inputs.x]\nurl = 'file:///etc/passwd'", "http"),
        (STEP + "[inputs.x]\nhub = 'a/b'\nurl = 'https://example.com/x'", "either `hub` or `url`"),
        (STEP + "[env]\nROWS = '{decode_rows}'", "declare the settings `parallel` and `drafts`"),
    ],
)
def test_a_mistake_is_named_with_its_file(survey, text, words):
    with pytest.raises(SparkgapError, match=r"mine\.toml") as caught:
        survey(text)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("", [("make", 0, 1), ("deliver", 1, 1)]),
        ("env.R = '{rank}'", [("make", 0, 1), ("deliver", 1, 1), ("make", 0, 0)]),
        ("where = 'each'", [("make", 1, 1), ("make", 0, 0)]),
    ],
)
def test_a_step_runs_once_or_once_a_rank_or_on_each_node(survey, more, expected):
    found = survey(STEP + more + "\n[steps.unused]\nrun = [['x']]")
    assert [(job.kind, job.node, job.rank) for job in jobs(found, make_plan(found))] == expected


def test_a_workers_own_image_of_that_tag_is_used_only_if_its_layers_are_the_heads(survey):
    found = survey(STEP)
    other = found.nodes[1].facts.model_copy(update={"images": {"a/b:1": Image(fingerprint="other")}})
    found = replace(found, nodes=[found.nodes[0], replace(found.nodes[1], facts=other)])
    plan = make_plan(found)
    assert (plan.ranks[1].image, "a/b:1" in plan.ranks[1].command) == ("a/b:1", False)
    assert [job.node for job in jobs(found, plan) if job.kind == "send image"] == [1]


def finding_ids(found):
    plan = make_plan(found)
    return [finding.id for finding in preparation.findings(found, plan, jobs(found, plan))]


def test_needs_are_added_up_for_each_filesystem(survey):
    def errors(image_device):
        disks = {
            kind: Disk(folder=kind, device=n, free_bytes=10**10) for kind, n in [("cache", 1), ("images", image_device)]
        }
        found = survey(f"image_gb = 6\n{STEP}size_gb = 6", images={}, disks=disks)
        return finding_ids(found)

    assert (errors(1), errors(2)) == (["disk-space"] * 2, [])


def test_a_wrong_label_is_an_error_unless_the_user_chose_the_image(survey):
    def ids(*assignments):
        images = dict.fromkeys(("a/b:1", "a/c:1"), Image(fingerprint=""))
        found = survey(f"image_labels.build = '7'\n{STEP}", *assignments, images=images)
        return finding_ids(found)

    assert (ids(), ids("image=a/c:1")) == (["image-label"], [])


def test_large_work_is_shown_and_needs_a_yes(survey, capsys):
    found = survey(STEP + "size_gb = 106")
    work = jobs(found, make_plan(found))
    with pytest.raises(SparkgapError, match="--yes"):
        consent(TerminalUi(), yes=False, needs_answer=True)(found, work)
    assert capsys.readouterr().err.count("= 98.7 GiB of the 2794.0 GiB free") == 2
    consent(TerminalUi(), yes=True, needs_answer=True)(found, work)


def test_step_may_keep_a_name_that_a_newer_placeholder_has(survey):
    rank = make_plan(survey(STEP + STEP.replace("out", "graph_sizes") + "[env]\nMADE = '{graph_sizes}'")).ranks[0]
    assert "/derived/graph_sizes-" in rank.env["MADE"]
