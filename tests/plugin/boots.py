"""Boots of generated six-layer models, side by side on one GPU: about 50 GiB of its memory, and 45 GB of disk."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from sparkgap.node.repack import repack
from sparkgap_vllm.synthetic import SIX_LAYERS, Form, write_checkpoint, write_engram
from tests.bed.head import CHECKOUT, free_port
from tests.plugin.checkpoints import with_plugin
from tests.plugin.comparison import FAULTS

AT_ONCE = 4
ENGRAM_ON = {"engram_overlap": True, "engram_cache_mib": 128, "engram_threads": 4}
ENGRAM_OFF = {"engram_overlap": False, "engram_cache_mib": 0, "engram_threads": 1}
FLAGS = ["--language-model-only", "--no-enable-prefix-caching", "--max-model-len", "8192", "--max-num-seqs", "4"]
FLAGS += ["--kv-cache-memory-bytes", "512M", "--gpu-memory-utilization", "0.02", "--max-num-batched-tokens", "256"]
FLAGS += ["--kernel-config", '{"enable_jit_warmup":false,"enable_cutedsl_warmup":false}']


class Boots:
    """`boots[name]` waits for what the method of that name records. Logs and logits stay in the folder."""

    recorder = "tests.plugin.inside.logits"

    def __init__(self, folder, plugin_metadata):
        self.folder, self._generating, self._started = folder, threading.Lock(), {}
        paths = [CHECKOUT / "src", CHECKOUT, plugin_metadata, *filter(None, [os.environ.get("PYTHONPATH")])]
        self._env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}

    @contextlib.contextmanager
    def running(self, names):
        """A boot takes minutes, and mostly of one core."""
        try:
            write_engram(self.folder / "engram", SIX_LAYERS, "cuda")
            list(repack(self.folder / "repacked", self.folder / "engram", self._model(Form.EXL3)[1]))
            with ThreadPoolExecutor(AT_ONCE) as pool:
                self._started = {name: pool.submit(getattr(self, name)) for name in names}
                yield self
        finally:
            for name in ("engram", "repacked", *(form.value for form in Form)):
                shutil.rmtree(self.folder / name, ignore_errors=True)

    def __getitem__(self, name):
        return self._started[name].result()

    def twin(self):
        return self._record("twin", ["plain", "trace", "after_long_prompt"], self._model(Form.DECODED))

    def on_disk(self):
        runs = ["plain", "again", "trace", "after_long_prompt", "with_reversed_indexers", *FAULTS]
        runs += ["running_ahead", "with_slow_reader", "with_reader_paused", "with_failing_disk"]
        return self._record("on-disk", runs, self._plugin(Form.EXL3, **ENGRAM_ON))

    def repacked(self):
        runs = ["plain", "running_ahead", "with_dead_reader"]
        return self._record("repacked", runs, self._plugin(Form.EXL3, **ENGRAM_ON, engram=self.folder / "repacked"))

    def read_before_step(self):
        runs = ["plain", "running_ahead", "with_changed_hash_arguments"]
        return self._record("read-before-step", runs, self._plugin(Form.EXL3, **ENGRAM_OFF))

    def in_memory(self):
        return self._record("in-memory", ["plain", "running_ahead"], self._plugin(Form.EXL3, engram_in_memory=True))

    def native(self):
        return self._record("native", ["plain", "trace"], self._model(Form.NATIVE))

    def native_on_disk(self):
        return self._record("native-on-disk", ["plain", "again"], self._plugin(Form.NATIVE))

    def experts_only(self):
        return self._record("experts-only", ["plain", "trace"], self._plugin(Form.EXPERTS))

    def two_ranks(self):
        """In long chunks, for which vLLM shares more work between the ranks."""
        flags = [*self._plugin(Form.EXL3, in_place=True), "--max-num-batched-tokens", "2048"]
        return self._record_two_ranks(["warm_up", "plain", "after_long_prompt"], flags)[0]

    def _record_two_ranks(self, runs, flags):
        group = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        with ThreadPoolExecutor(2) as pool:
            ranks = [pool.submit(self._record, f"rank-{n}", runs, flags, RANK=str(n), **group) for n in range(2)]
            return [rank.result() for rank in ranks]

    def _model(self, form):
        config = SIX_LAYERS if form is Form.EXL3 else SIX_LAYERS | {"dspark_n_routed_experts": 1}  # Only `up` drafts.
        with self._generating:  # The generator seeds torch for the whole process.
            if not (model := self.folder / form.value).exists():
                write_checkpoint(model, config, form, device="cuda")
                torch.cuda.empty_cache()
        return ["--model", model]

    def _plugin(self, form, **options):
        flag, model = self._model(form)
        return [flag, *with_plugin(model, **{"engram": self.folder / "engram", "fused_decode": True} | options)]

    def _record(self, name, runs, flags, recorder=None, **env):
        out, log = self.folder / f"{name}.pt", self.folder / f"{name}.log"
        argv = [sys.executable, "-m", recorder or self.recorder, out, ",".join(runs), *FLAGS, *flags]
        with log.open("w") as file:
            done = subprocess.run(argv, env=self._env | env, stdout=file, stderr=file)
        assert done.returncode == 0, f"{log} ends:\n{log.read_text()[-6000:]}"
        return torch.load(out)
