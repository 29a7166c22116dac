"""A new user's first minutes: the real starter model on real `transformers serve`, from each way of installing."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.bed.head import CHECKOUT, Head

pytestmark = [pytest.mark.engine, pytest.mark.timeout(1200)]


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """What a clone of the working tree would hold."""
    clone = tmp_path_factory.mktemp("starter") / "my clone"
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=CHECKOUT).stdout.split("\0")[:-1]:
        if (CHECKOUT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(CHECKOUT / name, clone / name)
    run("git", "init", cwd=clone)
    run("git", "add", ".", cwd=clone)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test", cwd=clone)
    return clone


@pytest.fixture(scope="module")
def user(clone):
    """One state folder for all, so that the engine is installed once."""
    head = Head(clone.parent / "user")
    yield head
    head.close()


def assert_streams_sense(user):
    import openai

    client = openai.OpenAI(base_url=f"{user.url}/v1", api_key="x", max_retries=0)
    (model,) = (each.id for each in client.models.list())
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chunks = list(
        client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=16, stream=True)
    )
    pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices and chunk.choices[0].delta.content]
    assert len(pieces) > 2
    assert "Paris" in "".join(pieces)
    assert {chunk.model for chunk in chunks} == {model}
    assert user.http("/page.css")[0] == 200


def test_start_sh_in_a_fresh_clone(clone, user):
    assert f"{user.url}/v1" in run(clone / "start.sh", env=user.env, cwd="/").stdout
    assert_streams_sense(user)
    assert user.json("connect")["context"] == 8192
    run(clone / "stop.sh", env=user.env)
    assert user.stored()["phase"] == "stopped"


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    run(sys.executable, "-m", "build", "--outdir", folder := tmp_path_factory.mktemp("dist"), clone)
    return next(folder.glob("*.whl"))


def test_an_installed_package_outside_the_checkout(wheel, user, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    run(sys.executable, "-m", "pip", "--python", tmp_path, "install", "--no-compile", wheel)
    run(tmp_path / "bin/sparkgap", "up", env=user.env, cwd="/")
    assert_streams_sense(user)
    run(tmp_path / "bin/sparkgap", "down", env=user.env, cwd="/")


def test_an_install_from_git_has_the_wheels_files(clone, wheel, tmp_path):
    source = f"git+{clone.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", tmp_path, source)
    with zipfile.ZipFile(wheel) as files:
        names = [name for name in files.namelist() if not name.endswith("/RECORD")]
        assert [name for name in names if (tmp_path / name).read_bytes() != files.read(name)] == []


def test_a_model_that_is_only_named_serves_and_comes_back_with_no_hub(user, monkeypatch):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert "since this machine has no GPU" in user.run("up", model).stderr
    assert_streams_sense(user)
    monkeypatch.setitem(user.env, "HF_HUB_OFFLINE", "1")
    assert not user.json("up", model)["changed"]  # which is also what the systemd unit runs
    assert user.json("restart", "--set=context=4096")["overrides"]["context"] == "4096"
    back = user.json("rollback")
    assert (back["model"], "context" in back["overrides"]) == (model, False)
    user.run("down")


def test_an_environment_that_cannot_be_built_is_reported_with_pips_words(head):
    head.env["PIP_NO_INDEX"] = "1"
    recipe = head.recipe(engine="command", args=["serve", "{engine_port}"], requirements=["not a requirement"])
    assert re.search(
        r"could not install the engine.*Invalid requirement", head.run("up", recipe, status=1).stderr, re.S
    )
