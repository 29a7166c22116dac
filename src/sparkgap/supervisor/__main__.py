"""`python -m sparkgap.supervisor STATE_FOLDER`. It starts once `standby.py` says `go` on its standard input."""

import asyncio
import gc
import sys
from pathlib import Path

from sparkgap.state.deployment import Deployment
from sparkgap.supervisor.supervisor import supervise

if __name__ == "__main__":
    gc.freeze()  # What is imported stays, so no collection need look at it, the one at exit included.
    deployment = Deployment(Path(sys.argv[1]))
    if sys.stdin.read() == "go" and (order := deployment.order()):
        asyncio.run(supervise(deployment, order))
