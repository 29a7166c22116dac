import json
import os
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkgap.core.errors import SparkgapError
from sparkgap.deploy.secrets import Scrubber, named_secrets
from sparkgap.deploy.survey import survey_stock_sparks
from sparkgap.plan.planner import make_plan
from tests.checks.inventory import write_llama

SECRET = "correct-horse-battery"


def ids(answer, severity="error"):
    return [each["id"] for each in answer["findings"] if each["severity"] == severity]


def test_every_finding_comes_in_one_run_and_can_be_waived(desk, tmp_path):
    folder = write_llama(tmp_path / "llama")
    os.truncate(folder / "model-00001-of-00003.safetensors", 5000)
    args = ["--max-model-len", "1M", "--max-num-seqs", "0", "--gpu-memory-utilization", "0.8"]
    recipe = desk.recipe(*args, model=str(folder), required_nodes=3, docker_image="org/image")
    answer = desk.check(recipe, "--sparks", 2, status=1)
    errors = ["too-few-nodes", "value-out-of-range", "shard-damaged", "heads-not-divisible", "context-too-long"]
    assert (ids(answer), ids(answer, "warning")) == (errors, ["moving-tag"])
    assert all(each["message"] and each["fix"] for each in answer["findings"])
    assert answer["memory"]["weights_bytes_per_rank"] > 0

    waiver = f"--set=waive={' , '.join(errors[1:]).upper()}"
    assert [each["id"] for each in desk.check(recipe, "--sparks", 3, waiver, status=0)["waived"]] == errors[1:]
    assert "waived shard-damaged: " in desk.run("check", recipe, "--sparks", 3, waiver, status=0)


def test_a_missing_shard_or_folder_is_an_error_that_hides_no_other(desk, tmp_path):
    folder = write_llama(tmp_path / "llama")
    (folder / "model-00002-of-00003.safetensors").unlink()
    for model, name in ((folder, "shard-missing"), (tmp_path / "absent", "model-unavailable")):
        answer = desk.check(desk.recipe("--max-num-seqs", 0, model=str(model)), "--sparks", 2, status=1)
        assert set(ids(answer)) == {name, "value-out-of-range"}
        assert answer["memory"]["weights_bytes_per_rank"] is None


def test_an_absent_model_and_an_absent_overlay_are_both_found(desk):
    recipe = desk.recipe("--max-num-seqs", 0, model="/absent", settings={"overlay": "/absent.safetensors"})
    assert ids(desk.check(recipe, "--sparks", 2, status=1)) == ["no-plan", "model-unavailable", "value-out-of-range"]


def test_an_absent_pack_is_one_finding_for_a_recipe_that_prepares_from_it(desk):
    assert ids(desk.check("deepseek-v4.1-flash", "--sparks", 2, "--set=pack=/absent", status=1)) == [
        "model-unavailable"
    ]


def test_a_file_that_only_some_other_program_reads_stops_nothing(desk, tmp_path):
    (folder := tmp_path / "own").mkdir()
    (folder / "model.safetensors").write_bytes(b"a format of its own")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    recipe = desk.recipe("serve", "{engine_port}", engine="command", model=str(folder))
    assert ids(desk.check(recipe, "--sparks", 2, status=0), "warning") == ["shard-damaged"]


def test_without_the_hub_it_says_what_it_could_not_check(desk):
    answer = desk.check(desk.recipe(), "--sparks", 2, status=0)
    assert "the files of org/model: the hub cannot be reached." in answer["unchecked"]


def test_a_recipe_that_cannot_be_loaded_or_planned_is_a_finding(desk):
    extra_brace = desk.check(desk.recipe("--speculative-config", '{"method":"dspark"}}'), "--sparks", 2, status=1)
    assert ids(extra_brace) == ["recipe-invalid"] and "not valid JSON" in extra_brace["findings"][0]["message"]
    assert ids(desk.check(desk.recipe(engine="command"), "--sparks", 2, status=1)) == ["recipe-invalid"]


@pytest.mark.parametrize(
    ("args", "keys", "first"),
    [
        (["--headless"], {"tensor_parallel_size": 1}, ["recipe-invalid", "recipe-invalid"]),
        (["-tp", 4], {}, ["no-plan"]),
        ([], {"features": ["tool", "thinkin"]}, ["recipe-invalid", "recipe-invalid"]),
        ([], {"settings": {"overlay": "/absent.safetensors"}}, ["no-plan"]),
    ],
)
def test_a_fault_that_leaves_a_launch_to_judge_hides_nothing(desk, tmp_path, args, keys, first):
    recipe = desk.recipe(*args, "--max-model-len", "1M", model=str(write_llama(tmp_path / "llama")), **keys)
    answer = desk.check(recipe, "--sparks", 2, "--set=waive=recipe-invalid,no-plan", status=1)
    assert ids(answer) == [*first, "context-too-long"] and answer["memory"]["weights_bytes_per_rank"]


def test_a_link_that_is_not_there_hides_nothing(desk, monkeypatch):
    async def unlinked(*_, **__):
        raise SparkgapError("No link joins the nodes.")

    monkeypatch.setattr("sparkgap.deploy.assess.survey_nodes", unlinked)
    answer = desk.check(desk.recipe("--max-num-seqs", 0, required_nodes=1), status=1)
    assert ids(answer) == ["no-plan", "value-out-of-range"]


def test_a_fault_that_both_the_nodes_and_stock_sparks_show_is_told_once(desk, monkeypatch):
    async def contradicted(spec, deployment, *_, **__):
        make_plan(await survey_stock_sparks(spec, deployment))

    monkeypatch.setattr("sparkgap.deploy.assess.survey_nodes", contradicted)
    assert ids(desk.check(desk.recipe("-tp", 4, required_nodes=1), status=1)) == ["no-plan"]


@pytest.mark.parametrize(
    ("beside", "args", "severity"),
    [
        ("notes.txt", [], "error"),
        ("model.safetensors", [], "warning"),
        ("consolidated.safetensors", [], "warning"),
        ("notes.txt", ["--load-format", "sharded_state"], "warning"),
    ],
)
def test_an_index_that_may_not_be_read_stops_nothing(desk, tmp_path, beside, args, severity):
    folder = write_llama(tmp_path / "llama")
    (folder / "model-00001-of-00003.safetensors").rename(folder / beside)
    answer = desk.check(desk.recipe(*args, model=str(folder)), "--sparks", 2, status=int(severity == "error"))
    assert ids(answer, severity) == ["shard-missing"]


def test_the_folder_above_a_model_is_not_taken_for_one(desk, tmp_path):
    folder = write_llama(tmp_path / "models/llama").parent
    assert ids(desk.check(desk.recipe(model=str(folder)), "--sparks", 2, status=0), "warning") == ["model-incomplete"]


def test_a_model_that_the_hub_refuses_is_a_warning(desk, monkeypatch):
    async def refuse(*_, **__):
        raise SparkgapError("The hub has no model org/model.")

    assert ids(desk.check(desk.recipe(), "--sparks", 2, status=0), "warning") == []
    monkeypatch.setattr("sparkgap.checkpoint.hub.resolve", refuse)
    assert ids(desk.check(desk.recipe(), "--sparks", 2, status=0), "warning") == ["model-not-listed"]


def test_each_silent_worker_is_named_and_the_recipe_is_still_judged(desk, tmp_path, monkeypatch):
    (ssh := tmp_path / "ssh").write_text("#!/bin/sh\necho 'Host key verification failed.' >&2\nexit 255\n")
    ssh.chmod(0o755)  # A stand-in, which connects to nothing.
    monkeypatch.setenv("PATH", str(tmp_path))
    answer = desk.check(desk.recipe("--max-num-seqs", 0, required_nodes=3), "--set=workers=b,c", status=1)
    assert ids(answer) == ["node-unreachable", "node-unreachable", "engine-missing", "value-out-of-range"]
    assert answer["findings"][1]["message"] == "worker c: its host key is not known."


def test_up_stops_at_an_error_and_goes_on_once_it_is_waived(head, tmp_path):
    folder = write_llama(tmp_path / "llama", model_type="deepseek_v4")
    (folder / "model-00002-of-00003.safetensors").unlink()
    recipe = head.standin_recipe(model=str(folder), env={"MY_TOKEN": SECRET})
    assert "add --set waive=shard-missing" in head.run("up", recipe, status=1).stderr
    assert head.up(recipe, waive="shard-missing", api_key="on")["state"] == "ready"

    key = (head.folder / "home/config/api-key").read_text().strip()
    with (head.state / "supervisor.log").open("a") as log:
        log.write(f"in passing {SECRET} and {key}\n")
    head.run("report", "-o", path := tmp_path / "report.md")
    report = path.read_text()
    assert SECRET not in report and key not in report and "in passing [removed] and [removed]" in report
    assert {"Check", "Status", "Facts", "Plan", "Log of rank 0"} <= set(re.findall("(?m)^## (.*)", report))
    assert "waived shard-missing" in report and '"total_bytes"' in report
    assert "exists" in head.run("report", "-o", path, status=1).stderr

    (head.folder / "home/config/config.toml").write_text("[settings")
    head.run("report", "-o", path, "--yes")
    assert "this is not valid TOML" in path.read_text()


def test_a_report_needs_no_launch_and_bears_damaged_state(desk, home, tmp_path):
    (home / "state").mkdir(parents=True)
    (home / "state/state.json").write_text("{")
    recipe = desk.recipe(sys.executable, "{engine_port}", "--hf-token", "short", engine="command", required_nodes=1)
    path = json.loads(desk.run("report", recipe, "-o", tmp_path / "report.md", "--json", status=0))["file"]
    with open(path) as file:
        report = file.read()
    assert "state.json is damaged" in report and "short" not in report


@pytest.mark.parametrize(
    "line",
    [
        "Authorization: Bearer {}",
        "HF_TOKEN={} python",
        "non-default args: {{'api_key': ['{}'], 'port': 1}}",
        '{{"password": "{}"}}',
        r'"{{\"hf_token\":\"{}\"}}"',
        "vllm serve --api-key {} --port 1",
        "pip install https://me:{}@host/simple",
        "GET /file?access_token={}&x=1",
        "using hf_{}",
        "vllm serve --api-key first {} --port 1",
        "argv: ['--hf-token', '{}']",
        "MY_PASSWORD=a&b;c,{}",
        "Authorization: Token {}",
        "x-api-key:  {}",
        "Cookie: a=b; session={}",
        "https://me:p@ss/{}@host/simple",
        "https://host/file?X-Amz-Signature={}",
        "HF_TOKEN_2={0} DB_PWD={0} GH_PAT={0} API_TOKENS={0} accessKey={0} api_key=on-{0}",
        "api_key=SecretStr('{0}'), token=b'{0}'",
        "using eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{}",
        "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\n{}\n-----END RSA PRIVATE KEY-----",
        "-----BEGIN OPENSSH PRIVATE KEY-----\n{}\n-----END OPENSSH PRIVATE KEY-----",
    ],
)
@given(secret=st.text("abcXYZ0189", min_size=16, max_size=40))
def test_a_secret_is_known_by_its_shape(line, secret):
    assert secret not in Scrubber([]).text(line.format(secret))


@pytest.mark.parametrize(
    "words",
    [
        [f"--hf-token={SECRET}"],
        ["--api-key", "first-key", SECRET],
        ["-e", f"MY_TOKEN={SECRET}"],
        ["--extra-config", json.dumps({"api_key": SECRET})],
        [f"https://me:{SECRET}@host/simple"],
    ],
)
def test_a_secret_inside_an_argument_is_removed_where_a_log_repeats_it(words):
    assert Scrubber(named_secrets({"argv": words})).text(f"using {SECRET} now") == "using [removed] now"


def test_what_only_sounds_secret_stays():
    line = "max_tokens=5 tokenizer='deepseek_v4' --max-total-tokens 100 api_key=None KeyError: 'aligner'"
    line += " PWD=/home/me http://host:5000/image@sha256:00"
    data = {"api_key": "auto", "args": ["--tokenizer-mode", "deepseek_v4", line], "max_tokens": 5}
    assert Scrubber([]).data(data) == data


def test_the_last_line_does_not_pass_for_a_clean_result_when_things_were_not_checked(desk):
    *lines, last = desk.run("check", "deepseek-v4.1-flash", "--sparks", 2, status=0).splitlines()
    gaps = sum(line.startswith("Not checked") for line in lines)
    assert last == f"0 errors, 0 warnings in what could be checked; {gaps} things not checked."


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ("request 7: prompt: 'it\\'s \"mine\"', params: x", "request 7: prompt: [removed], params: x"),
        ("prompt_token_ids: [1, 22], max_tokens=5", "prompt_token_ids: [removed], max_tokens=5"),
        ('Receive: obj=Input(text="it\'s", input_ids=[3])', "Receive: obj=Input(text=[removed], input_ids=[removed])"),
        ("input: {'role': 'user', 'content': 'cut sho", "input: {'role': 'user', 'content': [removed]"),
    ],
)
def test_a_prompt_that_an_engine_logged_is_removed(line, left):
    assert Scrubber([]).text(line) == left
