"""Only the gateway can call the engine. The engine is the stand-in, under each real one's flags."""

import json
import os
import socket
import stat
from pathlib import Path

import pytest

from sparkgap.node import private, runs
from tests.bed.head import Head

ASK = {"model": "m", "messages": []}


def serve(head, engine):
    (model := head.folder / "model").mkdir()
    (model / "config.json").write_text('{"model_type": "llama"}')
    (model / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    head.up(head.recipe(engine=engine, model=str(model), entrypoint=head.standin), served_name="m")
    assert head.http("/v1/chat/completions", ASK)[0] == 200
    plan = json.loads((head.state / "order.json").read_text())["plan"]
    file = Path(plan["ranks"][0]["private_file"])
    assert stat.S_IMODE(file.parent.parent.stat().st_mode) == 0o700
    return plan, file


def test_vllm_has_a_socket_and_no_port_however_long_the_path(tmp_path, warm):
    head = Head(tmp_path / ("long" * 20), warm=warm)
    try:
        plan, file = serve(head, "vllm")
        assert file.is_socket()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", plan["engine_port"]))
    finally:
        head.close()


def test_sglang_has_a_key_that_is_in_no_plan_argv_or_log(head):
    plan, file = serve(head, "sglang")
    direct, key = Head(head.folder), private.key_in(file.parent)
    direct.url = f"http://127.0.0.1:{plan['engine_port']}"
    assert [direct.http("/v1/seen", headers=h)[0] for h in ({}, {"Authorization": f"Bearer {key}"})] == [401, 200]
    assert "api_key=[removed]" in head.run("logs").stdout
    stored = [path.read_bytes() for path in head.state.rglob("*") if path.is_file() and private.LINK not in path.parts]
    assert not any(key.encode() in data for data in stored)


def test_a_socket_that_a_containers_user_made_is_opened_to_us(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path))
    monkeypatch.setattr(os, "getuid", lambda: 12345)
    (run := tmp_path / "state/runs/owner/run").mkdir(parents=True)
    private.prepare(file := tmp_path / "private/owner/socket", run)
    file.touch(0o755)
    # A STAND-IN for Docker, which notes its arguments and does what the real chmod would.
    (docker := tmp_path / "docker").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nchmod "$4" {file}\n')
    docker.chmod(0o755)
    (run / "spec.json").write_text(json.dumps({"container": {"runtime": str(docker), "name": "rank0"}}))
    for _ in range(2):
        runs.poll("owner", "run")
    assert (tmp_path / "calls").read_text() == "exec rank0 chmod 666 /run/sparkgap/socket\n"
