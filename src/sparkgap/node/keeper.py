"""The parent of one rank. It outlives the SSH connection, guards memory, writes the log and kills leftovers."""

import contextlib
import ctypes
import gc
import json
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from sparkgap.node import containers, neighbours, private, processes
from sparkgap.node.disk import overwrite_json, read_json, write_whole
from sparkgap.node.guard import GIB, SAMPLE_S, Guard, meminfo
from sparkgap.node.logfile import Log

PR_SET_CHILD_SUBREAPER = 36
LONGEST_LINE = 2**16
GRACE_S = 10
# An engine's note that it answered one of the supervisor's polls, which come every second.
POLL = re.compile(rb"\bGET /(?:metrics|health|v1/models)(?: HTTP/[\d.]+| 127\.0\.0\.1)?\W{1,5}200\b")


class Keeper:
    def __init__(self, folder: Path) -> None:
        self.folder, self.spec = folder, read_json(folder / "spec.json")
        self.guard = Guard(**self.spec["guard"])
        self.status: dict[str, Any] = {"pid": None}  # For a container it is the main process, once known.
        self.stop_asked = self.condemned = self.unlogged_dip = False
        self.engine_key = private.key_in(folder / private.LINK).encode()
        self.changed = threading.Event()
        self.log_lock, self.status_lock = threading.Lock(), threading.Lock()

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "stop_asked", True))
        signal.signal(neighbours.CONDEMN, lambda *_: setattr(self, "condemned", True))
        self.status["heeds_others"] = True
        # Orphans come to us, so a worker process that outlives its engine is still found.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        if not self._is_on_record():
            return
        self._sample()
        try:
            rank = self._spawn()
        except OSError as error:
            self._note(f"cannot run {self.spec['command'][0]}: {error.strerror}")
            self._finish(code=127, killed_for="", at=time.monotonic())
            return
        self.status |= {"session": processes.identify(rank.pid), "pid": None if self.spec["container"] else rank.pid}
        self._publish()
        # Disk writes can stall when memory is short, so the guard's thread makes none.
        copier = threading.Thread(target=self._copy_output, args=[rank], daemon=True)
        copier.start()
        threading.Thread(target=self._publish_changes, daemon=True).start()
        killed_for = self._watch(rank)
        ended = time.monotonic()
        self._kill(rank)
        copier.join(2)
        if killed_for:
            largest = ", ".join(processes.largest(5))
            self._note(f"the memory guard killed this rank: {killed_for}. Largest now: {largest}")
        self._finish(code=rank.poll(), killed_for=killed_for, at=ended)

    def _is_on_record(self) -> bool:
        """Waits for `runs.start` to store this keeper's identity. If a full disk prevents that, no rank may start."""
        deadline = time.monotonic() + GRACE_S
        while not (self.folder / "keeper.json").exists():
            if self.stop_asked or time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True

    def _spawn(self) -> "subprocess.Popen[bytes]":
        rank = subprocess.Popen(
            [word.encode() for word in self.spec["command"]],  # UTF-8, whatever this node's locale
            env={**os.environb, **{name.encode(): value.encode() for name, value in self.spec["env"].items()}},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        with contextlib.suppress(OSError):  # If the kernel must choose, it takes the rank and not the guard.
            Path(f"/proc/{rank.pid}/oom_score_adj").write_text("800")
        return rank

    def _sample(self) -> str:
        dips, low_water = self.guard.dips, self.guard.low_water
        reason = self.guard.check(meminfo()["MemAvailable"], time.monotonic())
        if self.guard.dips > dips:
            self.unlogged_dip = True
        if (dips, low_water) != (self.guard.dips, self.guard.low_water) or not self.status["pid"]:
            self.changed.set()
        return reason

    def _watch(self, rank: "subprocess.Popen[bytes]") -> str:
        """Waits until the rank ends or must be killed. Returns the memory guard's reason, if it has one."""
        deadline, next_sample = None, time.monotonic() + SAMPLE_S
        while self._still_runs(rank):
            if time.monotonic() >= next_sample:
                next_sample = time.monotonic() + SAMPLE_S
                if reason := self._sample():
                    if not neighbours.spare(self.folder, lambda: not self.condemned and bool(self._sample())):
                        return reason
                    self.guard.start_over()
            if self.condemned:
                return f"{meminfo()['MemAvailable'] / GIB:.2f} GiB available, under the floor of another model's guard"
            if self.stop_asked and deadline is None:
                deadline = time.monotonic() + GRACE_S
                with contextlib.suppress(OSError):
                    os.killpg(rank.pid, signal.SIGTERM)
                    os.killpg(rank.pid, signal.SIGCONT)
            if deadline and time.monotonic() > deadline:
                break
            time.sleep(SAMPLE_S / 5)
        return ""

    def _still_runs(self, rank: "subprocess.Popen[bytes]") -> bool:
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != rank.pid:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(ended.si_pid, 0)  # an orphan
        return rank.poll() is None

    def _kill(self, rank: "subprocess.Popen[bytes]") -> None:
        permitted = True
        if rank.poll() is None:
            # The quick ways first: listing processes or asking a daemon is slow when memory is short.
            if self.spec["container"] and self.status["pid"]:
                permitted = processes.send(self.status["pid"], signal.SIGKILL)
            with contextlib.suppress(OSError):
                os.killpg(rank.pid, signal.SIGKILL)
        if self.spec["container"]:
            began = time.monotonic()
            containers.remove(**self.spec["container"])
            if not permitted:
                how = f"`{self.spec['container']['runtime']} kill`, which took {time.monotonic() - began:.1f} s"
                self._note(f"this rank is another user's process, so it was ended with {how}")
        processes.kill_all(lambda: processes.descendants(os.getpid()), 60)

    def _copy_output(self, rank: "subprocess.Popen[bytes]") -> None:
        assert rank.stdout
        pipe, pending = rank.stdout.fileno(), b""
        while True:
            if pending and not select.select([pipe], [], [], 1)[0]:
                self._log([pending])  # a progress bar, or a last line with no line break
                pending = b""
            if not (data := os.read(pipe, LONGEST_LINE)):
                break
            *lines, pending = (pending + data).replace(b"\r", b"\n").split(b"\n")
            if len(pending) >= LONGEST_LINE:
                lines, pending = [*lines, pending], b""
            self._log(lines)
        self._log([pending])

    def _log(self, lines: list[bytes]) -> None:
        stamp = b"%.3f " % time.time()
        if data := b"".join(stamp + line + b"\n" for line in lines if line and not POLL.search(line)):
            if self.engine_key:  # Some engines print their arguments.
                data = data.replace(self.engine_key, b"[removed]")
            with self.log_lock, contextlib.suppress(OSError):  # A full disk must not stop the rank.
                Log(self.folder / "log").append(data)

    def _note(self, message: str) -> None:
        self._log([f"sparkgap: {message}".encode()])

    def _publish_changes(self) -> None:
        while self.changed.wait():
            self.changed.clear()
            if self.unlogged_dip:
                self.unlogged_dip = False
                self._note("memory dipped under the guard's floor and recovered")
            if self.spec["container"] and not self.status["pid"]:
                self.status["pid"] = containers.main_pid(**self.spec["container"])
            self._publish()

    def _publish(self) -> None:
        path = self.folder / "status.json"
        with self.status_lock:
            text = json.dumps(self.status | {"low_water": self.guard.low_water, "dips": self.guard.dips})
            try:
                write_whole(path, text, durable=False)  # It means nothing after a reboot.
            except OSError:
                with contextlib.suppress(OSError):
                    overwrite_json(path, text)

    def _finish(self, **how: object) -> None:
        self.status["exit"] = how
        self._publish()
        self.status_lock.acquire()  # never released, so that no other thread starts a write as we exit


def main() -> None:
    Keeper(Path(sys.argv[2])).run()
    gc.freeze()  # A stop waits for this process to end, so it skips the last search for garbage.
