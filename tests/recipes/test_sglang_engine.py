import asyncio

import pytest

from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy.survey import survey_stock_sparks
from sparkgap.engines.base import flag_values
from sparkgap.plan.planner import make_plan
from sparkgap.state.deployment import Deployment
from tests.bed import sglang_source


@pytest.fixture
def plan(write, tmp_path):
    write("{}", "model/config.json")

    def plan(extra="", *assignments, nodes=4):
        recipe = write(f'engine = "sglang"\nmodel = "{tmp_path}/model"\nrequired_nodes = {nodes}\n{extra}')
        return make_plan(
            asyncio.run(survey_stock_sparks(LaunchSpec.of(Request.of(recipe, list(assignments))), Deployment()))
        )

    return plan


@pytest.mark.engine
def test_sglangs_own_parser_reads_the_added_flags_as_meant(plan):
    made = plan("pipeline_parallel_size = 2", "served_name=m")
    for rank in made.ranks[0], made.ranks[3]:
        assert rank.argv[:2] == ["sglang", "serve"]
        wanted = {"model_path": rank.model_folder, "served_model_name": "m", "enable_metrics": True}
        wanted |= {"host": "127.0.0.1", "port": made.engine_port, "tp_size": 2, "pp_size": 2, "nnodes": 4}
        wanted |= {"dist_init_addr": f"{made.ranks[0].env['SGLANG_HOST_IP']}:{made.rendezvous_port}"}
        assert sglang_source.parse(rank.argv[2:]).items() >= (wanted | {"node_rank": rank.rank}).items()
    # An abbreviation would parse too, until a release adds a longer flag.
    assert {word for word in made.ranks[0].argv if word.startswith("--")} <= sglang_source.flags().keys()
    with pytest.raises(sglang_source.Refused, match="invalid choice: 'b12x'"):
        sglang_source.parse([*made.ranks[0].argv[2:], "--moe-runner-backend", "b12x"])


def test_workers_differ_only_in_their_number_and_address(plan):
    _, first, *others = plan().ranks  # The head also has its key.
    for rank in others:
        differing = [pair for pair in zip(first.argv, rank.argv, strict=True) if len(set(pair)) > 1]
        assert differing == [("1", str(rank.rank))]
        assert rank.env["SGLANG_HOST_IP"] != first.env["SGLANG_HOST_IP"]


def test_a_recipes_own_config_file_is_kept_in_place_of_the_key(plan):
    head = plan('args = ["--config", "/mine.yaml"]').ranks[0]
    assert (flag_values(head.argv, "--config"), head.private_file) == (["/mine.yaml"], None)


def test_one_node_needs_no_rendezvous(plan):
    assert not {"--nnodes", "--dist-init-addr"} & set(plan(nodes=1).ranks[0].argv)


def test_a_recipes_own_program_and_spellings_are_kept(plan):
    keys = 'entrypoint = ["python3", "-m", "sglang.launch_server"]\nargs = ["--tp", "4", "--enable-metrics"]'
    argv = plan(keys).ranks[0].argv
    assert argv[:3] == ["python3", "-m", "sglang.launch_server"]
    assert "--tp-size" not in argv
    assert argv.count("--enable-metrics") == 1


def test_a_served_name_with_a_colon_reaches_clients_but_not_sglang(plan):
    made = plan("", "served_name=model:latest")
    assert made.served_name == "model:latest"
    assert flag_values(made.ranks[0].argv, "--served-model-name") == ["model-latest"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ('args = ["--tp", "2"]', "this launch needs 4"),
        ('args = ["--host", "0.0.0.0"]', "the `host` setting"),
        ('args = ["--api-key=x"]', "the `api_key` setting"),
        ("tensor_parallel_size = 6", "do not spread evenly"),
    ],
)
def test_flags_that_contradict_the_launch_are_refused(plan, keys, said):
    with pytest.raises(SparkgapError, match=said):
        plan(keys)
