"""A stand-in for the GPU's side of a mailbox: what its kernels do, on the CPU. The serving thread is real."""

import time
from unittest import mock

from sparkgap_vllm.engram import mailbox
from sparkgap_vllm.engram.tables import decode


class GpuStopped(Exception):
    pass


def ask(mailboxes, table, hashes, is_padding):
    rows = hashes if is_padding is None else hashes.masked_fill(is_padding[: len(hashes), None], -1)
    mailboxes.rows[table, : len(rows)] = rows
    mailboxes.boxes["count"][table] = rows.numel()
    mailboxes.boxes["asked"][table] += 1


def receive(mailboxes, table, out):
    box, began = mailboxes.boxes[table], time.monotonic_ns()
    while box["served"] != box["asked"]:
        if box["served"] < 0 or time.monotonic_ns() - began > box["limit_ns"]:
            raise GpuStopped
        time.sleep(1e-4)
    decode(mailboxes.fetched[table, : len(out)], out)


def installed():
    standin = type("Mailboxes", (mailbox.Mailboxes,), {"ask": ask, "receive": receive})
    return mock.patch.multiple(mailbox, Mailboxes=standin, is_supported=lambda reader, device: True)
