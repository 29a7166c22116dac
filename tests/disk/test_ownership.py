"""What is not sparkgap's own stays, however it is mixed in with what is."""

import os
import shutil
import subprocess

import pytest
from huggingface_hub import HfApi, RepoFile, scan_cache_dir, snapshot_download

from sparkgap.cli.terminal import TerminalUi
from sparkgap.core.errors import SparkgapError
from sparkgap.node import partial
from sparkgap.node.disk import hub_cache
from tests.disk.home import FIRST, SECOND, Recipe, command, contents, entry, fetch, fetch_as_another_tool, snapshot

A, B, C = ({name: name.encode() * 5000} for name in ("a", "deep/b", "c"))
pytestmark = pytest.mark.usefixtures("home")


def prune():
    done = command("prune", "--yes")
    assert scan_cache_dir(hub_cache()).warnings == []
    return done


def blobs(model):
    return sorted(path.read_bytes() for path in snapshot(model).parents[1].glob("blobs/*"))


def test_only_our_own_files_leave_a_repository_that_another_tool_fills_too():
    fetch_as_another_tool("earlier", A)
    fetch("earlier", A | B)
    fetch("further", A | B)
    fetch_as_another_tool("further", C)
    fetch("revised", A | B)
    fetch_as_another_tool("revised", B | C, SECOND, ref="main")
    fetch_as_another_tool("based", A, ref="main")
    fetch("based", A | B, SECOND)
    fetch("ours", A | B)
    prune()
    left = {"earlier": (FIRST, A), "further": (FIRST, C), "revised": (SECOND, B | C), "based": (FIRST, A)}
    for model, (commit, files) in left.items():
        assert (contents(snapshot(model, commit)), blobs(model)) == (files, sorted(files.values())), model
        assert os.listdir(snapshot(model).parent) == [commit]
    assert sorted(os.listdir(hub_cache())) == sorted(f"models--org--{model}" for model in left)


@pytest.mark.parametrize(("added", "ref"), [({}, "main"), (C, "main"), ({".gitattributes": b"*"}, "")])
def test_a_revision_that_another_tool_was_served_from_our_files_stays(added, ref):
    fetch("model", A)
    fetch_as_another_tool("model", added, ref=ref)
    assert "another tool has asked for it too" in [item["kept"] for item in prune()["kept"]]
    assert contents(snapshot("model")) == A | added


def test_a_revision_that_the_hubs_library_was_asked_for_by_its_commit_stays(monkeypatch):
    listing = [RepoFile(path=name, size=len(data), oid=FIRST) for name, data in (A | B).items()]
    monkeypatch.setattr(HfApi, "list_repo_tree", lambda *_, **__: listing)  # A stand-in for the hub.
    for model in ("downloaded", "loaded"):
        fetch(model, A | B)
    snapshot_download("org/downloaded", revision=FIRST, allow_patterns=[*A, *B], cache_dir=hub_cache())
    (absent := snapshot("loaded").parents[1] / ".no_exist" / FIRST).mkdir(parents=True)
    (absent / "adapter_config.json").touch()
    prune()
    assert contents(snapshot("downloaded")) == contents(snapshot("loaded")) == A | B


def test_a_file_that_was_edited_fetched_again_or_linked_to_stays(tmp_path):
    for model in ("edited", "again", "hard", "soft"):
        fetch(model, A)
    (snapshot("edited") / "a").write_bytes(b"mine")
    shutil.rmtree(snapshot("again"))
    shutil.rmtree(snapshot("again").parents[1] / "blobs")
    fetch_as_another_tool("again", A)
    os.link((snapshot("hard") / "a").resolve(), tmp_path / "kept")
    snapshot("stranger").mkdir(parents=True)
    (snapshot("stranger") / "a").symlink_to(snapshot("soft") / "a")
    prune()
    assert [blobs(model) for model in ("edited", "again", "hard")] == [[b"mine"], [A["a"]], [A["a"]]]
    assert [contents(snapshot(model)) for model in ("edited", "again", "stranger")] == [{"a": b"mine"}, A, A]


def test_a_model_that_has_a_second_name_by_a_link_stays():
    for model in ("a", "m", "z"):
        fetch(model, A)
    (hub_cache() / "models--org--b").symlink_to("models--org--a")
    (hub_cache() / "models--org--y").symlink_to("models--org--z")
    snapshot("n").parent.mkdir(parents=True)
    snapshot("n").symlink_to(snapshot("m"))
    command("prune", "--yes")
    assert [contents(snapshot(model)) for model in "abmnyz"] == [A] * 6


def test_an_interrupted_download_is_ours_unless_it_is_being_written_or_another_tool_finished_it():
    def begun(model):
        return partial.open_partial(str(snapshot(model)), entry("a", A["a"]), resume=True)

    for model in ("dropped", "finished"):
        with begun(model) as written:
            written.write(b"aa")
    fetch_as_another_tool("finished", A)
    snapshot("busy").mkdir(parents=True)
    with begun("busy") as written:
        written.write(b"aa")
        prune()
    assert [blobs(model) for model in ("dropped", "finished", "busy")] == [[], [A["a"]], [b"aa"]]


def test_links_out_of_a_cache_are_not_followed_but_a_cache_that_was_moved_is_still_ours(home, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "weights").write_text("mine")
    recipe = Recipe("moved", A)
    (recipe.folder / "link").symlink_to(mine)
    (home / "cache/kv-cache").symlink_to(mine)
    (home / "cache/derived/linked-0123456789ab").symlink_to(mine)
    shutil.copytree(mine, home / "cache/models/my-own")
    subprocess.run(["cp", "--archive", repository := recipe.snapshot.parents[1], tmp_path / "other disk"], check=True)
    shutil.rmtree(repository)
    repository.symlink_to(tmp_path / "other disk")
    prune()
    assert (recipe.folder.exists(), blobs("moved"), repository.is_symlink()) == (False, [], True)
    assert contents(home / "cache/kv-cache") == contents(home / "cache/models/my-own") == {"weights": b"mine"}


def test_what_was_edited_in_a_derived_folder_or_added_to_it_is_set_aside(home):
    recipe = Recipe("old", A)
    (recipe.folder / "notes").write_text("my edit")
    (recipe.folder / os.fsdecode(b"caf\xe9")).write_text("my file")
    for _ in range(2):
        prune()
    assert (recipe.folder.exists(), sorted(contents(home / "cache/derived").values())) == (
        False,
        [b"my edit", b"my file"],
    )


def test_what_another_tool_takes_up_while_the_question_stands_stays(monkeypatch):
    def confirm(*_):
        fetch_as_another_tool("model", A, SECOND)
        fetch("unasked", C)
        return True

    fetch("model", A | B)
    monkeypatch.setattr(TerminalUi, "confirm", confirm)
    prune()
    assert (blobs("model"), contents(snapshot("unasked"))) == ([A["a"]], C)


def test_homes_that_share_a_hub_cache_keep_each_others_models_until_the_last_lets_go(home, monkeypatch, tmp_path):
    Recipe("model", A)
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path / "second"))
    second = Recipe("model", A).ran()
    monkeypatch.setenv("SPARKGAP_HOME", str(home))
    assert any("another sparkgap's" in item["kept"] for item in command("prune", "--all", "--yes")["kept"])
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path / "second"))
    assert second.is_whole
    command("prune", "--all", "--yes")
    assert os.listdir(hub_cache()) == []


def test_files_of_root_are_left_with_the_command_for_them_and_never_pass_for_a_cache(home, monkeypatch):
    def unlink(path, real=os.unlink, **options):  # A stand-in for the refusal, which root never meets.
        if path == "roots":
            raise PermissionError
        real(path, **options)

    (cache := home / "cache/containers/triton").mkdir(parents=True)
    for name in ("roots", "ours"):
        (cache / name).write_text("kernel")
    monkeypatch.setattr(os, "unlink", unlink)
    with pytest.raises(SparkgapError, match=rf"sudo rm -r {home}/cache/containers\.\w+\.sparkgap-trash"):
        command("prune", "--yes")
    assert (cache.parent.exists(), [path[-5:] for path in contents(home / "cache")]) == (False, ["roots"])


def test_bytes_are_what_the_disk_gives_back(home):
    fetch("model", A | {"same": A["a"]})
    fetch("model", A, SECOND)
    (cache := home / "cache/kv-cache").mkdir()
    with (cache / "sparse").open("wb") as file:
        file.write(b"x" * 8192)
        file.truncate(2**40)
    os.link(cache / "sparse", cache / "twice")
    paths = [cache, cache / "sparse", *hub_cache().glob("*/blobs/*"), *hub_cache().glob("*/snapshots/*/*")]
    assert command()["prunable_bytes"] == sum(path.lstat().st_blocks * 512 for path in paths) < 2**16
