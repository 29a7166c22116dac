import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkgap.config.foreign import env_file
from sparkgap.core.errors import SparkgapError
from tests.recipes.offline import flags_of, plan_of

ENV = """\
# my pair
WORKER=me@spark-b
FABRIC_PEER=192.168.100.11   # the CX7 link
export CONTEXT="524288"
PARALLEL='2'
THINKING=0
THINKING_BUDGET=
SERVED_NAME="deep # seek"
"""
OWN = {"context": 524288, "parallel": 2, "thinking": False, "served_name": "deep # seek"}


@pytest.fixture
def read(write):
    return lambda text: env_file.read(Path(write(text, ".env")))


@pytest.mark.parametrize(
    "saved",
    [
        ENV,
        b"\xef\xbb\xbf" + ENV.replace("\n", "\r\n").encode(),
        ENV.encode("utf-16"),
        ENV.replace("=", " = ").replace("\n", " \n\t"),
        ENV.replace('"524288"', "\u201c524288\u201d").rstrip(),
    ],
)
def test_the_scripts_names_become_settings(read, saved):
    assert read(saved) == env_file.Imported({"workers": "me@spark-b", "fabric": "192.168.100.11"}, OWN, {})


def test_the_scripts_own_defaults_give_the_recipes_default_launch(read):
    switches = ["THINKING", "DRAFTS", "RDMA", "GRAPHS", "SIDE", "PREFETCH", "ENGRAM_AIO", "REPLAY_FLOOR"]
    values = """CONTEXT=1048576 PARALLEL=4 MAX_TOKENS=32768 TEMPERATURE=1.0 TOP_P=0.95 TOP_K=20 NCCL_RAILS=2 PORT=8888
        PREFILL_INTERLEAVE_MS=250 SERVED_NAME=DeepSeek-V4.1-Flash-1017 HOST=0.0.0.0 ABLIT=0 MIN_AVAIL_GIB=112
        MEMGUARD_GIB=2.5 MEMGUARD_HOLD_S=4 MEMGUARD_HARD_GIB=1 WAIT_TIMEOUT=2400"""
    imported = read("\n".join([*values.split(), *(f"{name}=1" for name in switches)]))
    assert imported.ignored == {}
    assignments = [f"{name}={value}" for name, value in (imported.shared | imported.own).items()]
    ours, default = plan_of(env_file.RECIPE, *assignments), plan_of(env_file.RECIPE, "context=1048576")
    assert (ours.ranks, ours.served_name) == (default.ranks, default.served_name)


def test_imported_settings_reach_both_ranks(read):
    imported = read(ENV + "REASONING_EFFORT=low\nSIDE=0\nDRAFTS=0")
    head, worker = plan_of(env_file.RECIPE, *(f"{name}={value}" for name, value in imported.own.items())).ranks
    wanted = {"--context": [524288], "--parallel": [2], "--no-thinking": [], "--reasoning-effort": ["low"]}
    assert flags_of(head.argv).items() >= wanted.items()
    assert (
        flags_of(worker.argv).items() >= {"--pool": [524288], "--streams": [2], "--side": [0], "--drafts": [0]}.items()
    )


def test_what_has_no_meaning_is_reported_without_its_value(read):
    imported = read(
        "HF_TOKEN=hf_s3cret\nAPI_KEY=sk-s3cret\nPOOL=2097152\nNFS_PATH=/s3cret\nCONTXT=1\nMINE=s3cret\n"
        "hf_s3cret pasted\nPORT=9000\nPORT=9001\n"
    )
    assert (imported.shared, imported.own) == ({"port": 9000}, {"api_key": "on"})
    assert imported.ignored.keys() == {"HF_TOKEN", "API_KEY", "POOL", "NFS_PATH", "CONTXT", "MINE", "line 7", "line 9"}
    assert "did you mean CONTEXT" in imported.ignored["CONTXT"]
    assert "s3cret" not in repr(imported)


def test_the_runtime_is_taken_and_each_newer_name_has_a_reason_of_its_own(read):
    names = (
        "WORKER2 CONTAINER_RT_SUDO CGROUP_PARENT SPILL_DIR KV_SHARD GRAPH_CAP RDMA_NAP_US TF_FILL_CHUNKS GATEWAY_PORT"
    )
    imported = read(
        "CONTAINER_RT=podman\nTP=2\nUNKNOWN=1\nLOG_DIR=x\n" + "".join(f"{name}=1\n" for name in names.split())
    )
    assert imported.shared == {"container_runtime": "podman"}
    assert len(set(imported.ignored.values())) == len(imported.ignored) == len(names.split()) + 2


@pytest.mark.parametrize(
    ("text", "own"),
    [
        ("MODEL_ID=org/pack\nMODEL_REVISION=abc", {"pack": "org/pack@abc"}),
        ("MODEL_REVISION=abc", {"pack": "Mia-AiLab/DeepSeek-V4.1-Flash-1017-EXL3-EAQ-v1-2.9-bpw@abc"}),
        (f"MODEL_ID=Mia-AiLab/DeepSeek-V4.1-Flash-1017-EAQ-v1-2.9-bpw\nMODEL_REVISION={env_file.WITHDRAWN}", {}),
        ("ABLIT=1\nABLIT_REVISION=abc", {"overlay": env_file.OVERLAY.format(revision="abc")}),
        ("EAQ_V1_1=1\nIMAGE=mine:1", {"pack": f"{env_file.V1_1}@{env_file.V1_1_REVISION}", "image": "mine:1"}),
        ("EAQ_V1_1=1\nMODEL_ID=org/pack", {"pack": "org/pack"}),
        ("EAQ_V1_1=0\nTP=2", {}),
        ("API_KEY=0\nIMAGE=mine:1", {"image": "mine:1"}),
    ],
)
def test_the_pack_the_overlay_and_the_key(read, text, own):
    assert read(text).own == own


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("\nCONTEXT=512k", r"\.env:2: CONTEXT cannot be '512k'.\n.*whole number"),
        ("TOP_K=0", "at least 1"),
        ("WORKER=$(touch owned)", "SSH targets"),
        ("ABLIT=2", "ABLIT cannot be '2'.\n.*0 or 1"),
        ("CONTEXT=262144\nEAQ_V1_1=1", r"\.env:2: EAQ_V1_1 picks the v1.1 pack"),
        ("CONTEXT=262144\nTP=3", r"\.env:2: TP is '3'"),
        ("ENGRAM_REVISION=0000", "ENGRAM_REVISION picks other Engram tables"),
        ("CONTAINER_RT=lxc", "CONTAINER_RT cannot be"),
        ("MODEL_REVISION=a b", r"\.env:1: "),
        ("#!/bin/sh\necho hello", "no line is NAME=value"),
        ("A=1\n" * 70_000, "larger than 256 KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_value_gets_its_line_and_the_fix(read, text, said):
    with pytest.raises(SparkgapError) as refusal:
        read(text)
    assert re.search(said, str(refusal.value))


NAMES = st.sampled_from(
    [*env_file.SHARED, *env_file.OWN, "MODEL_REVISION", "ABLIT_REVISION", "EAQ_V1_1", "TP", "X", "export", ""]
)


@settings(max_examples=25)
@given(st.lists(st.tuples(NAMES, st.text("01a=#'\" /\0$", max_size=4)), max_size=4))
def test_any_lines_give_settings_or_a_message(tmp_path_factory, pairs):
    path = tmp_path_factory.getbasetemp() / "any.env"
    path.write_text("\n".join(map("=".join, pairs)))
    try:
        imported = env_file.read(path)
    except SparkgapError as error:
        assert error.fix
    else:
        assert len(imported.shared) + len(imported.own) <= len(pairs)
        assert all(imported.ignored.values())
