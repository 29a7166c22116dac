"""Prompts that try the tail skip, full steps and the KV cache on disk, in an engine that runs in this process.

python -m tests.plugin.inside.prompts OUT RUN[,RUN...] --model FOLDER [engine flags]
"""

import faulthandler
import os
import shutil
import sys
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from PIL import Image
from vllm import SamplingParams
from vllm.models.deepseek_v41.common import mm_preprocess

from sparkgap_vllm.adapter.v41 import in_place as hooks
from sparkgap_vllm.adapter.v41 import tail_skip as skipping
from sparkgap_vllm.adapter.v41.disk_cache import DiskCache
from sparkgap_vllm.disk_cache.copier import Copier
from tests.plugin.inside import logits
from tests.plugin.inside.logits import tokens

REPLY, LONG_PROMPT = 4, 30_000
BOOT_LIMIT_S, RUN_LIMIT_S = 420, 240  # Then the process prints every thread's stack, and fails.
RESTARTED = "restarted"  # the folder of the engine that gets the other one's files
SHORT_PROMPT = 500  # Past 512 tokens the indexers choose, and their choice differs from run to run.


@dataclass
class Served:
    """For each prompt, and then for each step."""

    logits: list = field(default_factory=list)  # of its last token
    replies: list = field(default_factory=list)
    cached: list = field(default_factory=list)
    chunks: list = field(default_factory=list)  # the rows of each request that is being read
    late_rows: list = field(default_factory=list)  # in the layers past the last source of keys


def serve(engine, prompts, salt=None, reply=REPLY):
    """Sends the prompts together. One that has the image's token gets an image."""
    (runner,) = engine.collective_rpc(lambda worker: worker.model_runner)
    state, served, batches, last_rows = runner.model_state, Served(), [], {}
    prepare, compute, run = state._prepare_replay_batch, runner.model.compute_logits, uuid.uuid4().hex

    def noting_rows(batch, *args):
        prepare(batch, *args)
        batches.append(batch)
        if (prefilling := batch.is_prefilling_np[: batch.num_reqs]).any():
            served.chunks.append(batch.num_scheduled_tokens[prefilling].tolist())
            replay = state.decoder_replay_layers.replay_batch
            served.late_rows.append(len(replay.rows) if replay else batch.num_tokens)

    def noting_logits(hidden_states, *args, **options):
        found, batch = compute(hidden_states, *args, **options), batches[-1]
        for row, name in enumerate(batch.req_ids):
            if batch.is_prefilling_np[row]:
                last_rows[int(name.split("-")[0])] = found[batch.cu_num_logits_np[row]].float()
        return found

    with (
        mock.patch.object(state, "_prepare_replay_batch", noting_rows),
        mock.patch.object(runner.model, "compute_logits", noting_logits),
    ):
        for number, prompt in enumerate(prompts):
            given = {"prompt_token_ids": prompt, "cache_salt": salt or run}
            if mm_preprocess.IMAGE_SENTINEL_BASE_ID in prompt:
                given["multi_modal_data"] = {"image": Image.new("RGB", (64, 64))}
            sampling = SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True, detokenize=False)
            engine.add_request(f"{number}-{run}", given, sampling)
        outputs = {}
        while engine.has_unfinished_requests():
            outputs |= {output.request_id: output for output in engine.step()}
            time.sleep(0.001)  # as vLLM's own loop does, or the disk cache's threads would starve
    for number in range(len(prompts)):
        served.logits.append(last_rows[number].cpu())
        served.replies.append(list(outputs[f"{number}-{run}"].outputs[0].token_ids))
        served.cached.append(outputs[f"{number}-{run}"].num_cached_tokens)
    return vars(served)


def with_image(length, seed):
    prompt = tokens(length, seed)
    prompt[length // 2] = mm_preprocess.IMAGE_SENTINEL_BASE_ID
    return prompt


def tail_skip(engine):
    """Each case with the skip, twice without it, and with a planted fault: a tail of one row."""
    (state,) = engine.collective_rpc(lambda worker: worker.model_runner.model_state)
    chunk = serve(engine, [tokens(2 * state.max_num_tokens, 0)])["chunks"][0][0]

    def after_a_hit():
        serve(engine, [tokens(3 * chunk, 1)], salt := uuid.uuid4().hex)
        return serve(engine, [tokens(3 * chunk, 1)[: chunk + 70] + tokens(2 * chunk - 130, 2)], salt)

    def cases():
        past = (-1, 0, 1, 5, 60, 127, 128, 129, state_tail - 129, state_tail - 1, state_tail, state_tail + 1)
        found = {f"{rows} past a chunk": serve(engine, [tokens(2 * chunk + rows, rows + 1)]) for rows in past}
        found["after a hit"] = after_a_hit()
        found["an image"] = serve(engine, [with_image(3 * chunk, 3)])
        found["beside an image"] = serve(engine, [with_image(2 * chunk, 4), tokens(3 * chunk + 9, 5)])
        return found

    results, state_tail = {}, state.text_tail
    for name, tail in (
        ("on", state_tail),
        ("off", skipping.WHOLE_PROMPT),
        ("off again", skipping.WHOLE_PROMPT),
        ("faulty", 1),
    ):
        with mock.patch.object(state, "text_tail", tail):
            results[name] = cases()
    return results


def in_place(engine):
    """Short prompts, which give the same logits in every run, as if they were long. Then two planted faults."""

    def logits_from(rows):
        with mock.patch.object(hooks, "MIN_ROWS", rows), mock.patch.object(hooks, "ENGRAM_ROWS", 128):
            return [serve(engine, [tokens(length, length)])["logits"][0] for length in range(260, SHORT_PROMPT, 15)]

    def overwriting(*args, updates, collapse=hooks.Boundary.collapse):
        return collapse(*args, updates=True)

    results = {"off": logits_from(sys.maxsize), "on": logits_from(200), "again": logits_from(200)}
    with mock.patch.object(hooks.Boundary, "collapse", overwriting):
        results["streams overwritten too soon"] = logits_from(200)
    with mock.patch.object(hooks, "rotate_heads", lambda *args, back=False, rotate=hooks.rotate_heads: rotate(*args)):
        results["output not rotated back"] = logits_from(200)
    return {name: {"logits": found} for name, found in results.items()}


def drafter(engine):
    """The drafter's view of a prompt, from the rows that were not skipped and from all."""
    (speculator,) = engine.collective_rpc(lambda worker: worker.model_runner.speculator)
    seen = []
    for long_step in (200, sys.maxsize):
        speculator.hidden_states.fill_(torch.nan)
        with mock.patch.object(skipping, "LONG_STEP", long_step):
            serve(engine, [tokens(SHORT_PROMPT, 0)], reply=1)
        seen.append(speculator.hidden_states[:SHORT_PROMPT].float().cpu())
    return seen


def kept(engine, length):
    prompt, began = tokens(length, length), time.monotonic()
    found = serve(engine, [prompt], "kept") | {"seconds": time.monotonic() - began}
    print(f"{length} tokens, {found['cached'][0]} cached: {found['seconds']:.2f} s", flush=True)
    return found


def before_restart(engine):
    results = {"cold": kept(engine, SHORT_PROMPT), "in memory": kept(engine, SHORT_PROMPT)}
    results |= {"long, cold": kept(engine, LONG_PROMPT), "long, in memory": kept(engine, LONG_PROMPT)}
    (connector,) = engine.collective_rpc(lambda worker: worker.model_runner.kv_connector.kv_connector)
    connector._copier.load([]).result()  # after the saves
    folder = connector._settings.folder
    shutil.copytree(folder, folder.with_name("copy")).rename(folder.with_name(RESTARTED))
    return results


def open_when_copied(connector, caches, stock=DiskCache.register_kv_caches):
    """The second engine boots beside the first, as far as the opening of its files."""
    while connector._settings.folder.name == RESTARTED and not connector._settings.folder.exists():
        time.sleep(0.1)
    stock(connector, caches)


def after_restart(engine):
    def from_disk(length):
        assert engine.reset_prefix_cache()
        return kept(engine, length)

    def swapped(own, transfers, load=Copier.load):
        return load(
            own, [each._replace(block=other.block) for each, other in zip(transfers, transfers[::-1], strict=True)]
        )

    results = {"on disk": from_disk(SHORT_PROMPT), "long, on disk": from_disk(LONG_PROMPT)}
    with mock.patch.object(Copier, "load", swapped):
        results["faulty"] = from_disk(SHORT_PROMPT)
    folder = engine.vllm_config.kv_transfer_config.kv_connector_extra_config["folder"]
    with (Path(folder) / "rank0.blocks").open("r+b") as file:
        for place in (100, os.fstat(file.fileno()).st_size // 2):  # in each prompt's blocks
            os.pwrite(file.fileno(), b"damage", place)
    results |= {"damaged": from_disk(SHORT_PROMPT), "mended": from_disk(SHORT_PROMPT)}
    return results | {"long, damaged": from_disk(LONG_PROMPT), "long, mended": from_disk(LONG_PROMPT)}


if __name__ == "__main__":
    faulthandler.dump_traceback_later(BOOT_LIMIT_S, exit=True)
    DiskCache.register_kv_caches = open_when_copied
    booted, _ = logits.boot(sys.argv[3:])
    recorded = {}
    for each in sys.argv[2].split(","):
        print(f"running {each}", flush=True)
        faulthandler.dump_traceback_later(RUN_LIMIT_S, exit=True)
        with torch.inference_mode():
            recorded[each] = globals()[each](booted)
        torch.save(recorded, sys.argv[1])
    booted.collective_rpc(lambda worker: worker.model_runner.kv_connector.kv_connector.shutdown())
    sys.stdout.flush()
    os._exit(0)  # vLLM's own clean-up fails on a torch older than it asks for.
