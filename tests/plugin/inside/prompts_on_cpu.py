"""The scheduler's and the ranks' part in long prompts, with vLLM's whole engine on the CPU."""

from tests.plugin.inside import whole

# isort: split
import os
import shutil
import zlib
from pathlib import Path

import torch
from vllm import EngineArgs, LLMEngine, SamplingParams, _custom_ops
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.models.deepseek_v41.nvidia import model
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from sparkgap_vllm.adapter.v41 import staging
from sparkgap_vllm.disk_cache import copier, store
from tests.plugin.inside import logits, prompts
from tests.plugin.inside.logits import tokens

FLAGS = [*whole.FLAGS, "--max-model-len", "2048", "--max-num-seqs", "4"]
logits.TOKEN_IDS, store.KEPT_FREE_BYTES = (10, 900), 0
# What the layers compute plays no part here, and would take minutes.
model.DeepseekV4Model.forward = lambda own, input_ids, positions, *_, **__: torch.zeros(
    len(positions), own.config.hidden_size, dtype=torch.bfloat16
)
staging.BeforeStep.before_step = lambda *_: None
_custom_ops.vocab_parallel_embedding = lambda ids, weight, *_: weight[ids * 0]


def steps(argv):
    """The rows of each step, for prompts alone and together."""
    vision = ["--mm-encoder-attn-backend", "TORCH_SDPA", "--skip-mm-profiling"]
    vision += ["--hf-overrides", '{"vision_min_pixels": 0}']
    engine, _ = logits.boot(["--model", *argv, *FLAGS, *vision])
    found = {"text": prompts.serve(engine, [tokens(900, 0)], reply=1)}
    found["beside an image"] = prompts.serve(engine, [prompts.with_image(500, 1), tokens(600, 2)], reply=1)
    found["beside a stream"] = prompts.serve(engine, [tokens(3, 3), tokens(600, 4)], reply=3)
    return found


class Worker(whole.Worker):
    """A rank with a folder of its own. No layer writes keys, so each saved block is made up here."""

    def init_device(self):
        self.vllm_config.kv_transfer_config.kv_connector_extra_config["folder"] += f"/node{self.rank}"
        save, load = copier.Copier.save, copier.Copier.load

        def made_up(key, blocks):
            seed = torch.Generator().manual_seed(zlib.crc32(key) + self.rank)
            return torch.randint(256, blocks.shape[1:], dtype=torch.uint8, generator=seed)

        def saving(own, transfers):
            for _, key, block in transfers:
                own._blocks[block] = made_up(key, own._blocks)
            save(own, transfers)

        def loading(own, transfers):
            if (result := load(own, transfers)).result():
                assert all(torch.equal(own._blocks[block], made_up(key, own._blocks)) for _, key, block in transfers)
            return result

        copier.Copier.save, copier.Copier.load = saving, loading
        type(current_platform).set_device = staticmethod(lambda device: None)
        super().init_device()

    def wait_for_saves(self):
        get_kv_transfer_group()._copier.load([]).result()

    def reopen(self, lose_files):
        """What a restart does to the connector."""
        connector = get_kv_transfer_group()
        if lose_files and self.rank == 1:
            shutil.rmtree(connector._settings.folder)
        connector.register_kv_caches({"any": connector._copier._blocks})


def on_two_disks(argv, folder):
    """The cached tokens that one prompt is told of, after each thing that may befall the cache."""
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    ranks = [
        "--tensor-parallel-size",
        "2",
        "--distributed-executor-backend",
        "mp",
        "--worker-cls",
        f"{__name__}.Worker",
    ]
    words = ["--model", *argv, *FLAGS, *ranks, "--language-model-only"]
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(list(map(str, words)))
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(arguments))
    core = engine.engine_core.engine_core

    def cached(length=300, **more):
        assert engine.reset_prefix_cache()
        sampling = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
        engine.add_request(os.urandom(4).hex(), {"prompt_token_ids": tokens(300, 0)[:length], **more}, sampling)
        outputs = []
        while engine.has_unfinished_requests():
            outputs += engine.step()
        engine.step()
        engine.collective_rpc("wait_for_saves")
        return outputs[-1].num_cached_tokens

    def restart(lose_files=False):
        engine.collective_rpc("reopen", args=(lose_files,))
        core._set_kv_connector_handshake_metadata()

    try:
        found = {"cold": cached()}
        restart()
        found |= {"restarted": cached(), "salted": cached(200, cache_salt="other")}
        with (Path(folder) / "node1" / "rank1.blocks").open("r+b") as file:
            os.pwrite(file.fileno(), b"damage", 100)
        found |= {"damaged": cached(), "mended": cached()}
        restart(lose_files=True)
        found["lost"] = cached()
        engine.reset_prefix_cache(reset_connector=True)
        cached(2)
        restart()
        return found | {"cleared": cached(200)}
    finally:
        core.model_executor.shutdown()
