"""Where mods are found, when they run, and what the user is asked. tests/deploy/test_imported.py runs them."""

import io
import os
import re
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkgap.config import mod_files
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy.history import spec_of
from sparkgap.deploy.prepare.mods import confirm
from sparkgap.node import programs
from sparkgap.node.calls import CallError
from sparkgap.plan.jobs import find_jobs
from sparkgap.plan.launch import Plan
from tests.recipes.offline import plan_of, survey_of

REGISTRIES = "registries:\n- {name: other, mods: other-mods}\n- {name: own, recipes: recipes, mods: own-mods}\n"


@pytest.fixture
def recipe(write):
    write(REGISTRIES, "clone/.sparkrun/registry.yaml")

    def recipe(**keys):
        keys = {"model": "org/model", "container": "org/image:1", "min_nodes": 2} | keys
        return write(yaml.safe_dump({"command": "vllm serve {model}"} | keys), "clone/recipes/big/mine.yaml")

    return recipe


def spec(path, *assignments):
    return LaunchSpec.of(Request.of(path, list(assignments)))


def findings(found):
    return {each.id: each for each in found.recipe_file.unsupported}


def test_a_mod_is_sought_beside_the_recipe_then_in_its_checkout_then_in_mods_dir(recipe, write, tmp_path):
    places = ["clone/recipes/big/mods/fix", "clone/recipes/big/fix", "clone/mods/fix", "clone/own-mods/fix"]
    places += ["clone/other-mods/fix", "theirs/mods/fix", "theirs/fix"]
    scripts = [Path(write("true", f"{place}/run.sh")) for place in places]
    path, mods_dir = recipe(mods=["mods/fix/"]), f"mods_dir={tmp_path}/theirs"
    for script in scripts:
        assert [mod.source for mod in spec(path, mods_dir).mods] == [str(script.parent)]
        script.unlink()
    missing = findings(spec(path, mods_dir))["mod"]
    assert (missing.severity, "mine.yaml:" in missing.message, "mods/fix" in missing.message) == ("error", True, True)
    assert all(f"Sought in {script.parent}" in missing.evidence for script in scripts)

    write("true", "clone/own-mods/fix/run.sh"), write("true", "clone/other-mods/fix/run.sh")
    assert spec(recipe(mods="@other/fix")).mods[0].source.endswith("other-mods/fix")


def test_mods_are_applied_once_on_the_head_in_order_and_a_waiver_leaves_them_out(recipe, write):
    write("true", "clone/mods/a/run.sh"), write("true", "clone/mods/b/run.sh")
    path = recipe(mods=["b", "a"], pre_exec="pip install x")
    plan = plan_of(path)
    engine_jobs = [(job.node, job.summary) for job in find_jobs(survey_of(path), plan)][:2]
    image = plan.ranks[0].local_image
    assert engine_jobs == [(0, "apply pre_exec 1, b, a to org/image:1"), (1, f"copy {image} from the head")]
    assert all(rank.command[-len(rank.argv) - 2 :][:2] == ["--entrypoint", "vllm"] for rank in plan.ranks)
    shutil.rmtree(Path(path).parents[2])
    assert spec_of(Plan.model_validate_json(plan.model_dump_json())).image_name == image  # as a rollback has it

    write("true", "clone/recipes/big/a/run.sh")
    without = spec(recipe(mods=["a", "gone"], pre_exec="true"), "waive=mod")
    assert (without.image_name, list(without.mods)) == ("org/image:1", [])


def test_the_image_is_made_again_for_just_what_goes_into_it(recipe, write):
    script, keys = "echo $MODE", {"mods": ["a"], "pre_exec": ["echo {k}"], "defaults": {"k": 1, "n": 1}}
    keys |= {"command": "vllm serve {model} --n {n}"}

    def name(*assignments, script=script, **changed):
        write(script, "clone/mods/a/run.sh")
        return spec(recipe(**keys | {"env": {"MODE": "a"}} | changed), *assignments).image_name

    first = name()
    write("cached", "clone/mods/a/__pycache__/x.pyc")
    assert {name("n=2"), name("port=9000"), name(env={"MODE": "a", "NCCL_DEBUG": "INFO"})} == {first}
    others = [name("k=2"), name("image=org/image:2"), name(script="true"), name(env={"MODE": "b"})]
    others.append(name(env={"MODE": "a", "PIP_INDEX_URL": "http://mirror"}))
    write("new", "clone/mods/a/deep/file")
    assert len({first, *others, name()}) == 7


@pytest.mark.parametrize(
    ("script", "at_start"),
    [
        ("pip install --no-cache-dir x; echo $SPARKRUN_MODEL $LENGTH", False),
        ("test $SPARKRUN_NODE_RANK = 0", True),
        ("cat $WEIGHTS/config.json", True),
        ("cp tuned.json ~/.cache/vllm/", True),
        ("ls /cache/runtime", True),
    ],
)
def test_a_mod_that_depends_on_its_node_runs_at_each_start_and_so_do_those_after_it(recipe, write, script, at_start):
    for name, text in {"first": "true", "second": script, "third": "curl -O http://host/file"}.items():
        write(text, f"clone/mods/{name}/run.sh")
    env = {"WEIGHTS": "{launch.model_path}", "LENGTH": "{config.n}"}
    found = spec(recipe(mods=["first", "second", "third"], env=env, defaults={"n": 4}))
    assert [mod.at_start for mod in found.mods] == [False, at_start, at_start]
    assert ("mod-downloads" in findings(found)) == at_start


def test_a_hook_keeps_its_shell_and_gets_its_nodes_values(recipe, tmp_path):
    hook = (
        """echo {k} ${k:-shell} {unknown} '{{"a"}}' \\ \n $SPARKRUN_NODE_RANK$SPARKRUN_IS_HEAD {resolved_model_path}"""
    )
    plan = plan_of(recipe(pre_exec=[hook, {"command": "test $SPARKRUN_NODE_RANK = 0"}], defaults={"k": 3}), "k=7")
    outcomes = []
    for rank in plan.ranks:
        entrypoint, image, dash_c, script, name, *argv = rank.command[rank.command.index("--entrypoint") + 1 :]
        assert (entrypoint, image, argv) == ("bash", "org/image:1", rank.argv)
        script = script.replace("/root/.cache", str(tmp_path), 1)
        done = subprocess.run(["bash", dash_c, script, name, "echo", "$served"], capture_output=True, text=True)
        outcomes.append((done.stdout.replace(rank.model_folder, "MODEL"), done.stderr, done.returncode))
    assert outcomes == [
        ('7 shell {unknown} {{"a"}} 01 MODEL\n$served\n', "", 0),
        ('7 shell {unknown} {{"a"}} 10 MODEL\n', "sparkgap: a mod failed: pre_exec 2\n", 1),
    ]


def test_the_user_is_asked_once_for_each_content_and_never_by_the_unit(recipe, write, monkeypatch):
    def asked(answer, *assignments):
        notes = []
        confirm(spec(path, *assignments).mods, SimpleNamespace(note=notes.append, confirm=lambda _: answer))
        return re.findall(r"\| (.*)", "".join(notes))

    write("echo a", "clone/mods/a/run.sh"), write("echo b", "clone/mods/b/run.sh")
    path = recipe(mods=["a", "b"], pre_exec=["echo {k}"], defaults={"k": 1})
    with pytest.raises(SparkgapError, match="have not run: pre_exec 1, a, b"):
        asked(False)
    assert [asked(True), asked(False), asked(False, "k=2")] == [["echo 1", "echo a", "echo b"], [], []]
    write("a patch", "clone/mods/b/fix.diff")
    with monkeypatch.context() as unit, pytest.raises(SparkgapError, match="Nobody has agreed to these mods: b"):
        unit.setenv("SYSTEMD_EXEC_PID", str(os.getpid()))
        asked(True)
    assert asked(True) == ["echo b"]


def packed(source):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        digest = mod_files.read(str(source), archive, "/to").digest
    assert digest == mod_files.read(str(source)).digest
    with tarfile.open(fileobj=io.BytesIO(data.getvalue())) as archive:
        return {
            each.name: each.linkname or (each.isfile() and (archive.extractfile(each).read(), each.mode))
            for each in archive
        }


def test_a_zip_or_a_folder_from_windows_is_the_same_mod_and_a_link_stays_a_link(recipe, write, tmp_path):
    write(b"\xef\xbb\xbf#!/bin/sh\r\ntrue\r\n", "mod/run.sh"), write(b"a\r\n", "mod/in/data")
    zipped = shutil.make_archive(tmp_path / "clone/mods/fix", "zip", tmp_path / "mod")
    wanted = {"to/in": False, "to/in/data": (b"a\r\n", 0o644), "to/run.sh": (b"#!/bin/sh\ntrue\n", 0o755)}
    assert packed(tmp_path / "mod") == packed(zipped) == wanted
    assert spec(recipe(mods=["mods/fix.zip"])).mods[0].dest == "/workspace/mods/fix"
    (tmp_path / "mod/key").symlink_to(secret := write("s3cret", "private"))
    os.mkfifo(tmp_path / "mod/pipe")
    assert packed(tmp_path / "mod") == wanted | {"to/key": secret}


@pytest.mark.parametrize(
    ("names", "said"),
    [(["fix/run.sh"], "no run.sh at its top"), (["run.sh", "../x"], "outside it"), (None, "not a zip")],
)
def test_a_wrong_zip_is_named(recipe, write, names, said):
    path = write("text", "clone/fix.zip")
    if names:
        with zipfile.ZipFile(path, "w") as zipped:
            [zipped.writestr(name, "") for name in names]
    assert said in findings(spec(recipe(mods=["fix.zip"])))["mod"].message


def test_a_huge_mod_is_refused_before_it_is_read(recipe, write):
    os.truncate(write("", "clone/mods/a/run.sh"), 2**40)
    assert "over 20,000 files or 2 GiB" in findings(spec(recipe(mods=["a"])))["mod"].message


def test_a_hook_copies_only_folders_that_came_with_the_recipe(recipe, write, tmp_path):
    write("", "clone/files/a"), write("", "clone/.ssh/key"), write("", "private/key")
    (tmp_path / "clone/link").symlink_to(tmp_path / "private")
    (mod,) = spec(recipe(pre_exec=[{"copy": "files"}])).mods
    assert (mod.source, mod.dest) == (f"{tmp_path}/clone/files", "/workspace/mods/files")
    for source in (".ssh", "link", "../../../private", f"{tmp_path}/private", f"{tmp_path}/clone"):
        assert "is not copied" in findings(spec(path := recipe(pre_exec=[{"copy": source}])))["mod"].message
    assert spec(path, f"mods_dir={tmp_path}").mods


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"mods": [{"a": 1}]}, "does not name a mod"),
        ({"mods": ["a"] * 101}, "`mods`"),
        ({"pre_exec": [{"echo a": "b"}]}, "in quotes"),
        ({"pre_exec": [{"copy": "a", "source_host": "b"}]}, "only from the head"),
        ({"pre_exec": [{"copy": "a", "dest": "relative"}]}, "absolute folder"),
        ({"pre_exec": [{"command": "a", "timeout": "long"}]}, "timeout"),
    ],
)
def test_a_wrong_entry_gets_its_line_and_the_cause(recipe, keys, said):
    with pytest.raises(SparkgapError, match=rf"(?s)mine\.yaml:\d+: .*{said}"):
        spec(recipe(**keys))


def test_a_hook_is_stopped_at_its_timeout(monkeypatch):
    reading, writing = os.pipe()
    with open(reading) as head, open(writing), pytest.raises(CallError) as failure:
        monkeypatch.setattr("sys.stdin", head)
        programs.follow(["sleep", "600"], CallError("failed"), 0.01)
    assert "stopped after 0.01 s" in failure.value.detail


TEXT = (
    st.text("a/.@~{}$ \n'", max_size=5) | st.sampled_from(["{port}", "{model}", "a" * 300]) | st.integers() | st.none()
)
ENTRIES = st.lists(TEXT | st.dictionaries(st.sampled_from(["copy", "dest", "command", "timeout"]), TEXT), max_size=2)


@settings(max_examples=25)
@given(st.dictionaries(st.sampled_from(["mods", "pre_exec"]), ENTRIES))
def test_any_entries_give_a_plan_or_a_message(tmp_path_factory, keys):
    path = tmp_path_factory.getbasetemp() / "hooks.yaml"
    path.write_text(yaml.safe_dump({"model": "org/model"} | keys))
    try:
        assert plan_of(path).ranks[0].container
    except SparkgapError as error:
        assert error.fix
