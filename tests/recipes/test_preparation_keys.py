import asyncio
from dataclasses import replace

import pytest

from sparkgap.checks.report import CheckReport
from sparkgap.checks.rules import preparation
from sparkgap.cli.terminal import TerminalUi
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy.assess import Assessment
from sparkgap.deploy.prepare.run import confirm_jobs
from sparkgap.deploy.survey import survey_stock_sparks
from sparkgap.node.facts import Disk
from sparkgap.node.images import Image
from sparkgap.plan.jobs import Deliver, Make, SendImage, find_jobs
from sparkgap.plan.planner import make_plan
from sparkgap.state.deployment import Deployment

START = 'engine = "command"\ndocker_image = "a/b:1"\nrequired_nodes = 2\nargs = ["run", "{engine_port}", "{out}"]\n'
STEP = '[steps.out]\nrun = [["make", "{out}"]]\n'


@pytest.fixture
def survey(write):
    def survey(text, *assignments, **facts):
        found = asyncio.run(
            survey_stock_sparks(LaunchSpec.of(Request.of(write(START + text), list(assignments))), Deployment())
        )
        return replace(found, nodes=[replace(node, facts=replace(node.facts, **facts)) for node in found.nodes])

    return survey


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[steps.out]\ntitle = 'x'", "does nothing"),
        ("[steps.out]\nrun = [['make', '{later}']]\n[steps.later]\nrun = [['x']]", "unknown placeholder `{later}`"),
        ("[steps.out]\nrun = [['make', '{engine_port}']]", "unknown placeholder"),
        ("[steps.out]\nrun = ['make']", "wrong value"),
        ("[steps.out]\nstart_from = ['model']", "not the model, an input or an earlier step"),
        ("[steps.out]\nrepack_engram = 'tables'", "not the model, an input or an earlier step"),
        ("[inputs.x]\nhub = 'a/b'\n[steps.out]\nrepack_engram = 'x'", "the recipe has no model"),
        (STEP + "repack_engram = 'model'", "does not go with"),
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
        ("", [(Make, 0, 1), (Deliver, 1, 1)]),
        ("env.R = '{rank}'", [(Make, 0, 1), (Deliver, 1, 1), (Make, 0, 0)]),
        ("where = 'each'", [(Make, 1, 1), (Make, 0, 0)]),
    ],
)
def test_a_step_runs_once_or_once_a_rank_or_on_each_node(survey, more, expected):
    found = survey(STEP + more + "\n[steps.unused]\nrun = [['x']]")
    jobs = find_jobs(found, make_plan(found))
    assert [(type(job), job.node, job.rank if type(job) is Make else job.node) for job in jobs] == expected


def test_a_workers_own_image_of_that_tag_is_used_only_if_its_layers_are_the_heads(survey):
    found = survey(STEP)
    other = replace(found.nodes[1].facts, images={"a/b:1": Image(fingerprint="other")})
    found = replace(found, nodes=[found.nodes[0], replace(found.nodes[1], facts=other)])
    plan = make_plan(found)
    assert (plan.ranks[1].image, "a/b:1" in plan.ranks[1].command) == ("a/b:1", False)
    assert [job.node for job in find_jobs(found, plan) if type(job) is SendImage] == [1]


def finding_ids(found):
    plan = make_plan(found)
    return [finding.id for finding in preparation.findings(found, plan, find_jobs(found, plan))]


def test_needs_are_added_up_for_each_filesystem(survey):
    def errors(image_device):
        disks = {
            kind: Disk(folder=kind, device=n, free_bytes=10**10) for kind, n in [("cache", 1), ("images", image_device)]
        }
        found = survey(f"image_gb = 6\n{STEP}size_gb = 6", images={}, disks=disks)
        return finding_ids(found)

    assert (errors(1), errors(2)) == (["disk-space"] * 2, [])


DISK_CACHE = "[settings.disk_cache]\ndefault = 8\nargs = ['--keep-in', '{kv_folder}']\n"


def test_only_a_container_that_names_the_kv_folder_can_reach_it(survey):
    def volumes(*assignments):
        ranks = make_plan(survey(STEP + DISK_CACHE, *assignments, cache_folder="/c")).ranks
        return [[word for word in rank.command if "kv-cache" in word] for rank in ranks]

    assert volumes() == [["/c/kv-cache:/c/kv-cache:rw", "/c/kv-cache"]] * 2
    assert volumes("disk_cache=0") == [[], []]


@pytest.mark.parametrize(
    ("free", "held", "step", "size", "fits"),
    [(12, 0, 0, 8, True), (11, 0, 0, 8, False), (5, 7, 0, 8, True), (12, 0, 1, 8, False), (1, 0, 0, 0, True)],
)
def test_the_kv_cache_on_disk_needs_room_beside_the_jobs(survey, free, held, step, size, fits):
    facts = {"disks": {"cache": Disk("/c", 1, free * 2**30)}, "kv_folder_bytes": held * 2**30}
    found = survey(f"{STEP}size_gb = {step}\n{DISK_CACHE}", f"disk_cache={size}", **facts)
    assert finding_ids(found) == ([] if fits else ["disk-cache"] * 2)


def test_a_wrong_label_is_an_error_unless_the_user_chose_the_image(survey):
    def ids(*assignments):
        images = dict.fromkeys(("a/b:1", "a/c:1"), Image(fingerprint=""))
        found = survey(f"image_labels.build = '7'\n{STEP}", *assignments, images=images)
        return finding_ids(found)

    assert (ids(), ids("image=a/c:1")) == (["image-label"], [])


def test_large_work_is_shown_and_needs_a_yes(survey, capsys):
    found = survey(STEP + "size_gb = 106")
    assessed = Assessment([], found, plan := make_plan(found), find_jobs(found, plan), CheckReport())
    with pytest.raises(SparkgapError, match="--yes"):
        confirm_jobs(assessed, TerminalUi(), unattended=False)
    assert capsys.readouterr().err.count("= 98.7 GiB of the 2794.0 GiB free") == 2
    confirm_jobs(assessed, TerminalUi(yes=True), unattended=False)


def test_step_may_keep_a_name_that_a_newer_placeholder_has(survey):
    rank = make_plan(survey(STEP + STEP.replace("out", "graph_sizes") + "[env]\nMADE = '{graph_sizes}'")).ranks[0]
    assert "/derived/graph_sizes-" in rank.env["MADE"]


def test_only_a_spark_evicts_what_its_rank_reads_before_a_start(survey):
    plan = make_plan(survey(STEP))
    assert plan.evict == {rank.rank: [rank.argv[-1]] for rank in plan.ranks}
    assert make_plan(survey(STEP, gpus=["NVIDIA H100"])).evict == {}
