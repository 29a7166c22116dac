"""Whether Codex, Claude Code and opencode finish a task although the engine is killed, and is away for six minutes.

Run it as root from the checkout, with npm installed: python -m benchmarks.agents_restart [--away SECONDS]
The agents are real, work side by side, and have only what `connect` prints. The engine is the tests' stand-in for
TensorFold's server. It is killed while each agent is halfway through a reply.
"""

import argparse
import contextlib
import os
import signal
import tempfile
import time
from pathlib import Path

from tests.bed import agent_task, agents
from tests.bed.head import Head, eventually
from tests.bed.repaired import seen_by, serve_repaired

PATIENCE_S = 240


def outlive_a_restart(folder: Path, away_s: float) -> dict[str, float]:
    """Returns the seconds from the kill until the engine served again, and until each agent had finished."""
    boot_file, stall_file = folder / "boot", folder / "stall"
    stall_file.touch()
    agents.install()
    with agents.only_loopback(), contextlib.closing(Head(folder / "head")) as head, contextlib.ExitStack() as running:
        # The first agent's stalled reply must not count as a hang while the last one still starts.
        engine_url = serve_repaired(head, "--boot-file", boot_file, "--stall-file", stall_file, stall_s=PATIENCE_S)
        working = running.enter_context(agents.every_agent(head, folder))
        for agent in working:
            agent_task.begin(agent)
        eventually(lambda: len({each["path"] for each in seen_by(engine_url) if "stalled" in each}) == 3, PATIENCE_S)

        boot_file.write_text(str(away_s))
        os.kill(head.json("status")["ranks"][0]["pid"], signal.SIGKILL)
        killed_at, seconds = time.monotonic(), {}
        stall_file.unlink()
        head.wait_for(restarts=1)

        def all_ended() -> bool:
            ended = {"engine": head.stored()["phase"] == "ready"} | {each.name: each.has_ended() for each in working}
            seconds.update(
                {name: time.monotonic() - killed_at for name in ended if ended[name] and name not in seconds}
            )
            return all(ended.values())

        with contextlib.suppress(AssertionError):  # The agent's own log says more.
            eventually(all_ended, away_s + PATIENCE_S)
        for agent in working:
            agent_task.assert_done(agent, within_s=0)
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--away", type=float, default=360, help="the seconds that the engine takes to start again")
    with tempfile.TemporaryDirectory() as folder:
        seconds = outlive_a_restart(Path(folder), parser.parse_args().away)
    print(f"The engine served again {seconds.pop('engine'):.0f} s after the kill.")
    for name, after in seconds.items():
        print(f"{name} finished its task {after:.0f} s after the kill.")


if __name__ == "__main__":
    main()
