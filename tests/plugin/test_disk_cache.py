"""The files of the KV cache on disk, with a tensor on the CPU as the cache."""

import os
import random
import resource
import threading

import pytest
import torch

from sparkgap_vllm.disk_cache import copier, store
from sparkgap_vllm.disk_cache.copier import Copier, Transfer
from sparkgap_vllm.disk_cache.fingerprint import fingerprint
from sparkgap_vllm.disk_cache.index import Index
from tests.plugin.checkpoints import cached_bytes

BLOCKS, BLOCK_BYTES, SLOT_BYTES, MODEL = 80, 5000, 8192, b"m" * 32


@pytest.fixture(autouse=True)
def _any_disk_has_room(monkeypatch):
    monkeypatch.setattr(store, "KEPT_FREE_BYTES", 0)


def key(number):
    return number.to_bytes(32, "big")


class Rank:
    def __init__(self, folder, model=MODEL, most_bytes=2**20):
        self.store = store.Store(folder, "rank0", model, BLOCK_BYTES, most_bytes)
        self.blocks = torch.randint(256, (BLOCKS, BLOCK_BYTES), dtype=torch.uint8)
        self.copier = Copier(self.store, self.blocks)

    def save(self, count):
        """Block n goes to slot n."""
        self.copier.save([Transfer(n, key(n), n) for n in range(count)])
        self.copier.load([]).result()
        return self

    def loads(self, *slots):
        return self.copier.load([Transfer(slot, key(slot), slot) for slot in slots]).result()

    def held(self):
        return len(Index.agreed([self.store.records()]))


@pytest.mark.parametrize("is_direct", [True, False])
def test_blocks_come_back_after_a_restart_in_any_order(tmp_path, monkeypatch, is_direct):
    if not is_direct:
        monkeypatch.setattr(store, "_make_direct", lambda descriptor: False)
    before, shuffle = Rank(tmp_path), random.Random(0)
    exact, slots, blocks = (
        before.blocks.clone(),
        shuffle.sample(range(100), BLOCKS),
        shuffle.sample(range(BLOCKS), BLOCKS),
    )
    before.copier.save([Transfer(slot, key(n), n) for n, slot in enumerate(slots)])
    before.blocks.zero_()  # The next step may reuse them at once.
    before.copier.close()
    after = Rank(tmp_path)
    index = Index.agreed([after.store.records()])
    assert after.copier.load([Transfer(index.use(key(n)), key(n), block) for n, block in enumerate(blocks)]).result()
    assert torch.equal(after.blocks[blocks], exact)
    assert not is_direct or cached_bytes(tmp_path / "rank0.blocks") == 0


def test_only_the_owner_can_read_the_files(tmp_path):
    Rank(folder := tmp_path / "kv").save(1)
    (folder / "rank0.blocks").chmod(0o644)
    Rank(folder)
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]


@pytest.mark.parametrize("place", [0, BLOCK_BYTES - 1, BLOCK_BYTES, BLOCK_BYTES + 40, BLOCK_BYTES + 65])
def test_a_flipped_bit_fails_the_load_of_its_block_alone(tmp_path, caplog, place):
    rank = Rank(tmp_path).save(3)
    with (tmp_path / "rank0.blocks").open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, SLOT_BYTES + place)
        os.pwrite(file.fileno(), bytes([byte ^ 4]), SLOT_BYTES + place)
    assert not rank.loads(0, 1, 2) and rank.loads(0, 2)
    assert "Slot 1 is missing or damaged" in caplog.text


def test_a_slot_that_holds_another_block_or_lies_past_the_end_fails(tmp_path):
    rank = Rank(tmp_path).save(3)
    assert not rank.copier.load([Transfer(1, key(2), 1)]).result()
    os.truncate(tmp_path / "rank0.blocks", 3 * SLOT_BYTES - 1)
    assert not rank.loads(2) and Rank(tmp_path).held() == 2


@pytest.mark.parametrize("name", ["rank0.blocks", "rank0.keys"])
def test_a_missing_file_empties_the_cache(tmp_path, name):
    Rank(tmp_path).save(3)
    (tmp_path / name).unlink()
    rank = Rank(tmp_path)
    assert rank.held() == 0 and rank.save(2).loads(0, 1)


def test_another_models_blocks_are_never_loaded(tmp_path):
    first = Rank(tmp_path).save(3)
    second = Rank(tmp_path, b"n" * 32)
    assert second.held() == 0
    first.save(3)  # It still runs.
    assert not second.loads(0)


def test_the_files_stay_within_their_size_even_when_it_is_lowered(tmp_path):
    for most_bytes in (300_000, 100_000, 10):
        rank = Rank(tmp_path, most_bytes=most_bytes)
        assert rank.store.slots == most_bytes // (SLOT_BYTES + 50)
        if rank.store.slots:
            rank.save(rank.store.slots)
            assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= most_bytes
    assert (tmp_path / "rank0.blocks").stat().st_size == 0


def test_the_last_of_a_disk_is_left_free(tmp_path, monkeypatch, caplog):
    rank = Rank(tmp_path).save(2)
    monkeypatch.setattr(store, "KEPT_FREE_BYTES", 2**60)
    rank.save(5).save(5)
    assert caplog.text.count("The disk is nearly full") == 1 and rank.loads(0, 1) and not rank.loads(4)
    assert Rank(tmp_path).store.slots == 2  # So the slots that it has are reused.


def test_a_write_that_the_system_cuts_short_costs_only_its_blocks(tmp_path):
    rank, limits = Rank(tmp_path).save(2), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 * SLOT_BYTES, limits[1]))
    try:
        rank.copier.save([Transfer(n, key(n), n) for n in (2, 3)])
        rank.copier.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    rank = Rank(tmp_path)
    assert rank.held() == 2 and rank.loads(0, 1)


@pytest.fixture
def disk_answers(monkeypatch):
    """A stand-in for a drive that hangs while this event is clear."""
    answers = threading.Event()
    answers.set()
    for call in (os.preadv, os.pwrite):
        monkeypatch.setattr(os, call.__name__, lambda *args, call=call: answers.wait(30) and call(*args))
    yield answers
    answers.set()


def test_a_load_from_a_hung_disk_fails_in_time_and_writes_nothing_later(tmp_path, monkeypatch, caplog, disk_answers):
    rank = Rank(tmp_path).save(3)
    rank.blocks.zero_()
    disk_answers.clear()
    with monkeypatch.context() as patch:
        patch.setattr(copier, "LOAD_WAIT_S", 0.05)
        assert not rank.loads(0, 1) and "The disk took more than" in caplog.text
    disk_answers.set()
    assert rank.loads(2) and rank.blocks[:3].any(1).tolist() == [False, False, True]


def test_steps_wait_only_once_for_a_hung_disk_and_saving_resumes(tmp_path, monkeypatch, caplog, disk_answers):
    rank = Rank(tmp_path)
    monkeypatch.setattr(copier, "SAVE_WAIT_S", 0.01)
    disk_answers.clear()
    for n in range(copier.WAITING_SAVES + 3):
        rank.copier.save([Transfer(n, key(n), n)])
    disk_answers.set()
    assert caplog.text.count("catches up") == 1
    assert rank.loads(*range(copier.WAITING_SAVES)) and not rank.loads(copier.WAITING_SAVES)
    assert rank.save(9).loads(*range(9))


def test_the_index_has_only_what_every_rank_has(tmp_path):
    ranks = [Rank(tmp_path / "a").save(5), Rank(tmp_path / "b", most_bytes=40_000).save(4)]
    ranks[1].copier.save([Transfer(1, key(9), 0)])
    ranks[1].copier.close()
    index = Index.agreed([rank.store.records() for rank in ranks])
    assert index.slots == 4 and [n for n in range(10) if key(n) in index] == [0, 2, 3]
    assert Index.agreed([ranks[0].store.records(), b""]).slots == 0


def test_a_new_block_takes_a_free_slot_and_then_the_longest_unused():
    index = Index(3)
    assert [index.use(key(n)) for n in (0, 1, 2, 0, 3)] == [0, 1, 2, 0, 1] and key(1) not in index
    index.forget([key(0), key(1)])
    assert [index.use(key(n)) for n in (4, 5)] == [0, 2]


def test_the_fingerprint_follows_the_weights_and_the_settings(tmp_path):
    (weights := tmp_path / "model.safetensors").write_bytes(b"a" * 100)
    first, written = fingerprint([tmp_path], "fp8"), weights.stat().st_mtime_ns
    (tmp_path / "README.md").touch()
    assert fingerprint([tmp_path], "fp8") == first != fingerprint([tmp_path], "bf16")
    os.utime(weights, ns=(0, written + 1))
    assert fingerprint([tmp_path], "fp8") != first
    weights.write_bytes(b"b" * 100)
    os.utime(weights, ns=(0, written))
    assert fingerprint([tmp_path], "fp8") != first
