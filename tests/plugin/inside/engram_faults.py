"""Faults planted in the reading of Engram's rows, and runs that show what the engine makes of them."""

import contextlib
import gc
import os
import threading
import time
import uuid
from unittest import mock

import torch
from vllm import SamplingParams

from sparkgap_vllm.adapter.v41 import staging
from sparkgap_vllm.engram.reader import Reader

read = Reader.read
# Once the GPU has stopped, freeing a pinned tensor aborts the process. So errors are kept, and no garbage is collected.
errors = []


@contextlib.contextmanager
def reading_with(model, faulty_read):
    """Beside a step no Python reads the rows, so a stand-in takes the place of the serving thread."""
    with mock.patch.object(Reader, "read", faulty_read):
        if not isinstance(model.engram_rows, staging.BesideStep):
            yield
            return
        (mailboxes := model.engram_rows.mailboxes).stop()
        (thread := threading.Thread(target=serve, args=(mailboxes, done := threading.Event()), daemon=True)).start()
        yield
        torch.accelerator.synchronize()
        done.set()
        thread.join()
        mailboxes.start()


def serve(mailboxes, done):
    while not done.wait(1e-4):
        for table, (box, rows, out) in enumerate(zip(mailboxes.boxes, mailboxes.rows, mailboxes.fetched, strict=True)):
            if (asked := box["asked"]) != box["served"]:
                tokens = box["count"] // rows.shape[1]
                mailboxes.reader.read(table, rows[:tokens].numpy(), out[:tokens].numpy())
                box["served"] = asked


def wrong_row_offset(model):
    return reading_with(model, lambda reader, table, rows, out: read(reader, table, rows + 1, out))


def stale_rows(model):
    """What a graph that did not wait for its rows would get: in a decode step, those of the step before."""
    return reading_with(model, lambda reader, table, rows, out: len(rows) > 1 and read(reader, table, rows, out))


def add_streams(engine, seeds, tokens):
    """They sample, so that every step has new tokens.

    Keep them under 512 tokens: beyond that the indexers choose among the tokens, and no two runs agree in every bit.
    """
    for seed in seeds:
        sampling = SamplingParams(seed=seed, max_tokens=tokens + 9 * seed, ignore_eos=True, detokenize=False)
        engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": list(range(1000, 1005 + 41 * seed))}, sampling)


def running_ahead(engine, model, tokens=300):
    """A checksum of each row of logits. Nothing here waits for the GPU, so the host runs ahead, as in a server."""
    sums, compute = [], model.compute_logits

    def record(hidden_states):
        sums.append((logits := compute(hidden_states)).float().view(torch.int32).sum(1))
        return logits

    with mock.patch.object(model, "compute_logits", record):
        for streams in (1, 4):
            add_streams(engine, range(streams), tokens)
            while engine.has_unfinished_requests():
                engine.step()
    return torch.cat(sums).cpu()


def with_slow_reader(engine, model):
    with reading_with(model, lambda *args: time.sleep(0.003) or read(*args)):
        return running_ahead(engine, model)


def with_reader_paused(engine, model, limit_s=0.5):
    """Whether the host can queue a whole step, and return, while the GPU still lacks that step's rows."""
    mailboxes = model.engram_rows.mailboxes
    add_streams(engine, [0], 30)
    for _ in range(10):
        engine.step()
    torch.accelerator.synchronize()
    mailboxes.stop()
    served = mailboxes.boxes["served"].copy()
    (resume := threading.Timer(limit_s, mailboxes.start)).start()
    engine.step()
    returned_first = bool((mailboxes.boxes["served"] == served).all())
    resume.join()
    torch.accelerator.synchronize()
    was_queued = bool((mailboxes.boxes["served"] == served + 1).all())
    while engine.has_unfinished_requests():
        engine.step()
    return returned_first and was_queued


def ending(engine, fault):
    """Plants the fault in the middle of a reply. Gives the error, and the steps that still gave a token."""
    add_streams(engine, [4], 1000)  # a reply whose rows are not in the cache
    for _ in range(10):
        engine.step()
    gc.disable()
    fault()
    steps = 0
    try:
        while engine.has_unfinished_requests():
            steps += bool(engine.step())
    except (RuntimeError, ValueError) as error:
        errors.append(error)
        return str(error), steps


def with_failing_disk(engine, model):
    """No other run can follow this one, or the next."""

    def empty_the_files():
        with open(os.memfd_create("empty")) as empty:
            for descriptor in model.engram_rows.reader._files:
                os.dup2(empty.fileno(), descriptor)

    return ending(engine, empty_the_files)


def with_dead_reader(engine, model):
    mailboxes = model.engram_rows.mailboxes
    mailboxes.boxes["limit_ns"] = 10**9
    return ending(engine, mailboxes.stop)
