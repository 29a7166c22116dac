"""The memory plan of a launch beside other deployments, on stock Sparks."""

from dataclasses import replace

import pytest

from sparkgap.checkpoint.contents import Contents, Group
from sparkgap.checks.rules.preparation import job_rule
from sparkgap.checks.run import check_recipe
from sparkgap.deploy.beside import with_neighbours
from sparkgap.plan.jobs import Job
from sparkgap.plan.planner import make_plan
from sparkgap.plan.survey import Neighbour
from sparkgap.state.deployment import Deployment
from tests.checks.cases import finding

GIB = 2**30


@pytest.fixture
def beside(desk):
    """Returns the context of a model with 20 GiB of weights, beside `chat`."""

    def beside(held_gib, *, planned_gib=0, ready=True, needs_gib=0, replaces=False):
        contents = Contents(config={}, groups=[Group("layers.weight", "BF16", (10 * GIB,), 1)], complete=True)
        recipe = desk.recipe("--kv-cache-memory-bytes", "1G", required_nodes=1)
        plan = desk.case(recipe, settings=[f"min_avail_gib={needs_gib}"]).plan
        others = [Neighbour("chat", "owner", plan.model_copy(update={"node_bytes": planned_gib * GIB}), ready)]
        ctx = desk.case(recipe, contents, has_ranks=replaces, rank_bytes={"owner": held_gib * GIB})
        (node,) = ctx.survey.nodes
        facts = replace(node.facts, available_bytes=node.facts.available_bytes - held_gib * GIB)
        nodes = [replace(node, facts=with_neighbours(facts, node.host, others))]
        return replace(ctx, survey=replace(ctx.survey, nodes=nodes, neighbours=others))

    return beside


@pytest.mark.parametrize(
    ("case", "fits"),
    [
        ({"held_gib": 60}, True),
        ({"held_gib": 60, "planned_gib": 105}, True),
        ({"held_gib": 105}, False),
        ({"held_gib": 105, "replaces": True}, False),
        ({"held_gib": 5, "planned_gib": 105, "ready": False}, False),
        ({"held_gib": 5, "needs_gib": 110, "ready": False}, False),
    ],
)
def test_the_plan_counts_what_a_neighbour_holds_or_is_about_to_take(beside, case, fits):
    report = check_recipe(beside(**case))
    assert (report.memory.fits, not report.errors) == (fits, fits)
    assert fits or "`sparkgap down --name chat`" in finding(report, "memory-does-not-fit").fix


def test_a_launch_may_not_take_what_a_neighbour_needs_to_start_again(beside):
    assert not check_recipe(beside(60, needs_gib=80)).errors
    (error,) = check_recipe(beside(60, needs_gib=100)).errors
    assert (error.id, "chat could not start again" in error.message) == ("memory-beside", True)


def test_a_launch_keeps_off_the_ports_of_a_neighbour_that_has_not_bound_them(beside):
    survey = beside(1).survey
    ours, theirs = make_plan(survey), survey.neighbours[0].plan
    assert len({ours.engine_port, ours.rendezvous_port, theirs.engine_port, theirs.rendezvous_port}) == 4


def test_heavy_work_advises_stopping_by_name(beside):
    survey = replace(beside(1, replaces=True).survey, deployment="embed")
    (found,) = job_rule.run("vllm", survey, 0, [Job(0, "a step", runs_code=True)])
    assert found.fix == "run `sparkgap down --name embed` and `sparkgap down --name chat` first."


def test_check_with_only_a_name_checks_that_deployments_launch(desk):
    plan = desk.case(desk.recipe(required_nodes=1, docker_image="org/a:1"), settings=["image=org/b:1"]).plan
    Deployment(name="embed").place_order(plan, adopt=False)
    answer = desk.check("--name=embed", "--sparks=1", status=0)
    assert (answer["recipe"], "org/b:1" in str(answer["findings"])) == (plan.name, True)


def test_the_case_of_a_name_does_not_count(home):
    Deployment(name="Stored").folder.mkdir(parents=True)
    names = [Deployment.named(name).name for name in ("Embed", "embed", "DEFAULT", "stored")]
    assert (names, Deployment.find("STORED").name) == (["embed", "embed", "default", "Stored"], "Stored")
