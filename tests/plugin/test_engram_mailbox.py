"""The thread that serves the GPU, with the real kernels on a GPU and with a stand-in for them on a CPU."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from sparkgap_vllm.engram import mailbox
from sparkgap_vllm.engram.tables import decode
from sparkgap_vllm.exl3 import jit
from tests.bed.head import CHECKOUT
from tests.plugin import standin_mailbox
from tests.plugin.engram_disk import Disk

TOKENS = 40
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@contextlib.contextmanager
def serving(disk, device):
    with standin_mailbox.installed() if device == "cpu" else contextlib.nullcontext():
        mailboxes = mailbox.Mailboxes(disk.reader(step_tokens=8), TOKENS, torch.empty(0, device=device).device)
    try:
        yield mailboxes
    finally:
        mailboxes.stop()


def step(mailboxes, hashes, is_padding=None):
    out = torch.empty(*hashes.shape, 256, dtype=torch.bfloat16, device=hashes.device)
    for table, of_table in enumerate(hashes):
        mailboxes.ask(table, of_table, is_padding)
    for table, of_table in enumerate(out):
        mailboxes.receive(table, of_table)
    return out


def decoded(content):
    decode(content := torch.as_tensor(content), out := torch.empty(*content.shape[:-1], 256, dtype=torch.bfloat16))
    return out


@each_device
def test_each_step_gets_its_own_rows_and_padding_gets_zeros(tmp_path, device):
    exact = decoded((disk := Disk(tmp_path)).write(rows := disk.some_rows(TOKENS)))
    with serving(disk, device) as mailboxes:
        for tokens in (1, 6, TOKENS, 6, 6):
            order, is_padding = torch.randint(TOKENS, (tokens,)), torch.arange(tokens) % 5 == 4
            strided = torch.from_numpy(rows)[:, order].repeat_interleave(2, 2).to(device)[:, :, 1::2]
            found = step(mailboxes, strided, is_padding.to(device)).cpu()
            assert torch.equal(found, exact[:, order] * ~is_padding[:, None, None])


@each_device
def test_late_rows_are_waited_for(tmp_path, device):
    exact = decoded((disk := Disk(tmp_path)).write(rows := disk.some_rows(6)))
    with serving(disk, device) as mailboxes:
        mailboxes.stop()
        threading.Timer(0.1, mailboxes.start).start()
        assert torch.equal(step(mailboxes, torch.from_numpy(rows).to(device)).cpu(), exact)


def test_failed_read_is_logged_and_ends_the_wait(tmp_path, caplog):
    with serving(disk := Disk(tmp_path), "cpu") as mailboxes:
        disk.cut_last_byte()
        with pytest.raises(standin_mailbox.GpuStopped):
            step(mailboxes, torch.from_numpy(disk.some_rows(1)))
        assert mailboxes.boxes["served"][1] == mailbox.FAILED and "14.safetensors at byte" in caplog.text


def test_thread_keeps_the_drive_awake_after_a_step_and_then_naps(tmp_path):
    with serving(Disk(tmp_path), "cpu") as mailboxes:
        status = Path(f"/proc/self/task/{mailboxes._thread.native_id}/stat")
        mailboxes.wake()
        while not mailboxes.reader.counters()["keep_awake_reads"]:
            mailboxes.wake()
            time.sleep(0.001)
        time.sleep(0.3)
        before = mailboxes.reader.counters()
        states = [time.sleep(0.002) or status.read_text().rpartition(") ")[2][0] for _ in range(50)]
        assert "S" in states and mailboxes.reader.counters() == before


@pytest.mark.parametrize("architecture", ["sm_90", "sm_121"])
def test_kernels_compile_for_hopper_and_gb10(architecture):
    assert ".acquire.sys" in jit.compile_kernel(mailbox.WAIT, architecture).ptx


@pytest.mark.gpu
def test_kernel_decodes_every_value_with_every_scale_as_torch_does(tmp_path):
    with serving(Disk(tmp_path), "cuda") as mailboxes:
        content = mailboxes.fetched[0].view(-1, 264)
        content[:, :256] = torch.arange(256)
        content[:, 256:] = (torch.arange(len(content))[:, None] + 7 * torch.arange(8)) % 256
        mailboxes.receive(0, out := torch.empty(TOKENS, 12, 256, dtype=torch.bfloat16, device="cuda"))
        torch.testing.assert_close(out.cpu(), decoded(mailboxes.fetched[0]), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_graph_gets_new_rows_at_each_replay_with_the_host_far_ahead(tmp_path):
    exact = decoded((disk := Disk(tmp_path)).write(rows := disk.some_rows(TOKENS))).cuda()
    rows, order = torch.from_numpy(rows).cuda(), torch.zeros(6, dtype=torch.long, device="cuda")
    with serving(disk, "cuda") as mailboxes:
        wrong = torch.zeros((), dtype=torch.long, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            wrong += (step(mailboxes, rows[:, order]) != exact[:, order]).sum()
        for _ in range(2000):
            order.random_(TOKENS)
            graph.replay()
        assert wrong.item() == 0 and mailboxes.boxes["served"].tolist() == [2000, 2000]


def stop_the_gpu(folder, fault):
    """Runs in a process of its own, which cannot use the GPU afterwards."""
    with serving(disk := Disk(Path(folder)), "cuda") as mailboxes:
        if fault == "failed read":
            disk.cut_last_byte()
        else:
            mailboxes.stop()
            mailboxes.boxes["limit_ns"] = 10**8
        print("rows:", np.count_nonzero(step(mailboxes, torch.from_numpy(disk.some_rows(1)).cuda()).float().cpu()))


@pytest.mark.gpu
@pytest.mark.parametrize(("fault", "cause"), [("failed read", "could not be read"), ("dead thread", "never came")])
def test_rows_that_cannot_come_stop_the_gpu(tmp_path, fault, cause):
    code = "import sys, tests.plugin.test_engram_mailbox as test; test.stop_the_gpu(*sys.argv[1:])"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(CHECKOUT), *sys.path])}
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path, fault], env=env, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1 and "rows:" not in done.stdout
    assert f"sparkgap: Engram's rows {cause}" in done.stderr and "device-side assert" in done.stderr
