"""`python -m sparkgap.supervisor STATE_FOLDER`. It starts once `standby.py` says `go` on its standard input."""

import asyncio
import gc
import sys
from pathlib import Path

from sparkgap.checks.known_errors import known_errors
from sparkgap.state.deployment import Deployment
from sparkgap.supervisor import log
from sparkgap.supervisor.supervisor import Supervisor

if __name__ == "__main__":
    known_errors()  # Read now: an upgrade may change or remove the package's files while this process runs.
    gc.freeze()  # Imported objects are never freed, so the collector can skip them, even at exit.
    home = Path(sys.argv[1])
    if sys.stdin.read() == "go":
        log.write_to(Deployment(home).supervisor_log)
        asyncio.run(Supervisor(home).run())
