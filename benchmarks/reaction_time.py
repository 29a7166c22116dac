"""How soon a dead rank is noticed, and how soon the guard kills one that takes too much.

Run it as root from the checkout, with 8 GiB to spare: python -m benchmarks.reaction_time
The engine is the tests' stand-in, which really allocates; the two hosts are network namespaces with real sshd.
"""

import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.launch_cost import spread, timed
from sparkgap.node.guard import GIB, meminfo
from tests.bed import hosts
from tests.bed.head import Head, is_running
from tests.bed.memory import mib_to_fall_under

ROUNDS = 5
HOLD_S = 2


def notice_idle_death(folder: Path) -> float:
    with hosts.Bed(folder / "bed", 2) as bed:
        head = bed.head(folder / "head")
        pid = head.up(head.standin_recipe(required_nodes=2))["ranks"][1]["pid"]
        time.sleep(1 + os.urandom(1)[0] / 256)  # anywhere between two polls
        os.kill(pid, signal.SIGKILL)
        seconds = timed(lambda: head.wait_for(phase="restarting"))
        head.close()
    return seconds


def kill_after_rule(folder: Path, hard: bool) -> float:
    """From the moment that the rule is met, as sampled every 5 ms, until the rank's process is gone."""
    head, floor = Head(folder), meminfo()["MemAvailable"] / GIB - 1
    limits = {"memguard_gib": floor, "memguard_hold_s": HOLD_S, "memguard_hard_gib": floor if hard else 0}
    pid = head.up(head.standin_recipe(), **limits)["ranks"][0]["pid"]
    size_mib = mib_to_fall_under(floor)
    body = {"model": "standin-model", "messages": [], "standin": {"allocate_mib": size_mib, "silent_s": 30}}
    (request := threading.Thread(target=head.http, args=["/v1/chat/completions", body])).start()
    while meminfo()["MemAvailable"] >= floor * GIB:
        if not request.is_alive():
            head.close()
            sys.exit("The stand-in's memory never reached the floor. Run it again on an idle machine.")
        time.sleep(0.005)
    met = time.monotonic() + (0 if hard else HOLD_S)
    while is_running(pid):
        time.sleep(0.005)
    seconds = time.monotonic() - met
    request.join()
    head.close()
    return seconds


def main() -> None:
    if reason := hosts.why_not() or (meminfo()["MemAvailable"] < 8 * GIB and "less than 8 GiB is available"):
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as name:
        folders = (Path(name, str(number)) for number in range(3 * ROUNDS))
        print(
            "idle worker rank killed, until noticed:", spread([notice_idle_death(next(folders)) for _ in range(ROUNDS)])
        )
        for hard, rule in ((True, "hard floor crossed"), (False, "hold time over")):
            print(
                f"{rule}, until the rank is gone:",
                spread([kill_after_rule(next(folders), hard) for _ in range(ROUNDS)]),
            )


if __name__ == "__main__":
    main()
