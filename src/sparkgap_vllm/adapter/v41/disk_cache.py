"""The KV cache on disk, as a KV connector of vLLM. `--kv-transfer-config` names this module and `DiskCache`.

vLLM makes one connector in the scheduler, which decides what goes where, and one in each rank, which has the files.
The scheduler reads none of them. Only blocks that vLLM's prefix cache would keep are saved, so after a hit on the disk
it rebuilds the sliding windows just as after a hit in memory.
"""

from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import vllm
from pydantic import BaseModel, Field, ValidationError
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core.kv_cache_utils import get_block_hash
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from sparkgap_vllm.adapter import LOAD_FORMAT, contract, log
from sparkgap_vllm.adapter.options import Options
from sparkgap_vllm.adapter.quantization import MODEL_TYPE
from sparkgap_vllm.disk_cache.copier import Copier, Transfer
from sparkgap_vllm.disk_cache.fingerprint import fingerprint
from sparkgap_vllm.disk_cache.index import Index
from sparkgap_vllm.disk_cache.store import Store
from sparkgap_vllm.errors import Refusal


class Settings(BaseModel, extra="forbid"):
    """`kv_connector_extra_config`."""

    folder: Path
    gib: float = Field(gt=0, allow_inf_nan=False)


@dataclass
class Orders(base.KVConnectorMetadata):
    """What the ranks do in one step, in this order."""

    clear: bool = False
    loads: dict[str, list[Transfer]] = field(default_factory=dict)
    saves: list[Transfer] = field(default_factory=list)


@dataclass
class Holdings(base.KVConnectorHandshakeMetadata):
    """What a rank found on its disk at the start."""

    records: bytes


class DiskCache(base.KVConnectorBase_V1, base.SupportsHMA):
    _cache_hit_source = CacheHitSource.DISK
    # A lost save is only a later miss, and a load waits for the steps before it.
    requires_kv_delivery = has_unordered_loads = False

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        contract.require(contract.DISK_CACHE)
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = _settings(vllm_config)
        if len(groups := kv_cache_config.prefix_cacheable_group_ids) != 1:
            raise Refusal("the KV cache on disk cannot hold sliding windows. Leave out --no-swa-bounded-replay.")
        self._group = groups[0]
        self._block_tokens = kv_cache_config.kv_cache_groups[self._group].block_size
        if vllm_config.cache_config.prefix_match_unit not in (None, self._block_tokens):
            raise Refusal("the KV cache on disk holds whole blocks. Leave out --prefix-match-unit.")
        # In the scheduler.
        self._index, self._orders = Index(0), Orders()
        self._hits: dict[str, range] = {}  # the blocks that a waiting request can load
        self._loading: dict[str, list[bytes]] = {}
        self._saved: dict[str, int] = {}  # how many of a running request's blocks are dealt with
        # In a rank.
        self._copier: Copier | None = None
        self._records = b""
        self._loads: dict[str, Future[bool]] = {}

    # The scheduler's side.

    def set_xfer_handshake_metadata(self, metadata: dict[int, Holdings]) -> None:
        self._index = Index.agreed([holdings.records for holdings in metadata.values()])
        held, room = (self._block_tokens * blocks for blocks in (len(self._index), self._index.slots))
        log.info("sparkgap: the KV cache on disk holds %d tokens, and has room for %d in all.", held, room)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        if not self._kv_cache_manager.prefix_cache_lookup_enabled(request):
            return 0, False
        first = num_computed_tokens // self._block_tokens
        stop = request.get_max_cache_hit_length() // self._block_tokens
        blocks = sum(1 for _ in takewhile(self._index.__contains__, request.block_hashes[first:stop]))
        self._hits[request.request_id] = range(first, first + blocks)
        return blocks * self._block_tokens, blocks > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        name = request.request_id
        self._saved[name] = 0
        if hit := self._hits.pop(name, range(0))[: num_external_tokens // self._block_tokens]:
            keys, own = request.block_hashes[hit.start : hit.stop], blocks.blocks[self._group][hit.start : hit.stop]
            self._loading[name] = keys
            self._orders.loads[name] = [
                Transfer(self._index.use(key), key, block.block_id) for key, block in zip(keys, own, strict=True)
            ]

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        # A request may bring a long prefix that is only in memory. That is saved over several steps.
        scheduler = self._vllm_config.scheduler_config
        most = 2 * scheduler.max_num_batched_tokens // self._block_tokens + scheduler.max_num_seqs
        orders, self._orders = self._orders, Orders()
        for name in scheduler_output.num_scheduled_tokens:
            blocks = self._kv_cache_manager.get_blocks(name).blocks[self._group]
            # A prompt longer than the whole cache would push out its own beginning.
            for number in range(self._saved[name], min(len(blocks), self._index.slots)):
                # vLLM gives a block its hash once it will be final by the end of this step.
                if (block := blocks[number]).block_hash is None or len(orders.saves) == most:
                    break
                is_new = (key := get_block_hash(block.block_hash)) not in self._index
                slot, self._saved[name] = self._index.use(key), number + 1
                if is_new:
                    orders.saves.append(Transfer(slot, key, block.block_id))
        return orders

    def update_connector_output(self, connector_output: Any) -> None:
        for name in connector_output.finished_recving or ():
            keys = self._loading.pop(name)
            if name in connector_output.failed_recving:
                self._index.forget(keys)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._hits.pop(request.request_id, None)
        self._saved.pop(request.request_id, None)
        # A block is of no use without those before it, so the last should be the first to go.
        for key in filter(self._index.__contains__, reversed(request.block_hashes)):
            self._index.use(key)
        return False, None

    def reset_cache(self) -> bool:
        self._index, self._orders.clear = Index(self._index.slots), True
        return True

    # A rank's side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        blocks, folder = _blocks(kv_caches, self._kv_cache_config), self._settings.folder.expanduser()
        try:
            name = f"rank{get_tensor_model_parallel_rank()}"
            store = Store(folder, name, self._fingerprint(), blocks.shape[1], int(self._settings.gib * 2**30))
            self._records, self._copier = store.records(), Copier(store, blocks)
        except OSError as error:
            log.warning("sparkgap: the KV cache will not be kept in %s: %s.", folder, error.strerror)

    def get_handshake_metadata(self) -> Holdings:
        return Holdings(self._records)

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        if self._copier:
            orders = self._get_connector_metadata()
            if orders.clear:
                self._copier.clear()
            self._loads |= {name: self._copier.load(transfers) for name, transfers in orders.loads.items()}

    def wait_for_save(self) -> None:
        """vLLM calls this once all of a step's work is queued."""
        if self._copier and (saves := self._get_connector_metadata().saves):
            self._copier.save(saves)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended = {name for name, load in self._loads.items() if load.done()}
        failed = {name for name in ended if not self._loads.pop(name).result()}
        return base.KVConnectorTransferResults(finished_recving=ended, failed_recving=failed)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request waits for its whole load before it runs."""

    def save_kv_layer(self, *_: Any, **__: Any) -> None:
        """A block holds all layers."""

    def shutdown(self) -> None:
        if self._copier:
            self._copier.close()

    def _fingerprint(self) -> bytes:
        """Of all that decides a block's bytes, apart from its tokens and from rounding."""
        config, cache = self._vllm_config, self._kv_cache_config
        model, specs = config.model_config, cache.kv_cache_groups[self._group].kv_cache_specs
        places = [(t.layers, t.offset, t.layer_stride) for t in cache.kv_cache_tensors if t.layers[0] in specs]
        ranks, dtype = config.parallel_config.tensor_parallel_size, config.cache_config.cache_dtype
        settings = vllm.__version__, model.hf_config.to_json_string(), ranks, dtype, specs
        engram = Options.parse(config.load_config.model_loader_extra_config).engram
        return fingerprint(filter(None, [Path(model.model), engram]), repr((*settings, places)))


def _settings(config: Any) -> Settings:
    transfer = config.kv_transfer_config
    if (config.load_config.load_format, config.model_config.hf_config.model_type) != (LOAD_FORMAT, MODEL_TYPE):
        raise Refusal(f"the KV cache on disk is only for DeepSeek-V4.1 with `--load-format {LOAD_FORMAT}`.")
    if transfer.kv_load_failure_policy != "recompute":
        raise Refusal(
            'a damaged file would fail a request. Add "kv_load_failure_policy": "recompute" to the connector.'
        )
    cache = config.cache_config
    if not (cache.enable_prefix_caching and cache.prefix_caching_hash_algo.startswith("sha256")):
        raise Refusal("the KV cache on disk needs prefix caching with SHA-256, which is vLLM's default.")
    try:
        return Settings.model_validate(given := transfer.kv_connector_extra_config)
    except ValidationError:
        keys = 'Its keys are "folder" and "gib", a size above 0'
        raise Refusal(f'"kv_connector_extra_config" cannot be {given!r}. {keys}.') from None


def _blocks(kv_caches: dict[str, torch.Tensor], config: Any) -> torch.Tensor:
    """The whole KV cache, as a row of bytes for each block."""
    storage, size = next(iter(kv_caches.values())).untyped_storage(), config.kv_cache_tensors[0].block_stride
    if any(t.block_stride != size or t.size != size * config.num_blocks for t in config.kv_cache_tensors):
        raise Refusal("the KV cache on disk needs a layout in which each block is in one piece. Turn it off.")
    rows = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return rows.set_(storage, 0, (config.num_blocks, size), (size, 1))
