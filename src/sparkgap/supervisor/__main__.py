"""`python -m sparkgap.supervisor STATE_FOLDER`. It starts once `standby.py` says `go` on its standard input."""

import gc
import importlib
import os
import sys
from pathlib import Path


def _import_aiohttp_without_certificates() -> None:
    """Its import parses every root certificate twice, which is a seventh of this start. No TLS is spoken here."""
    given = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    importlib.import_module("aiohttp")
    if given is None:  # The ranks inherit this environment.
        del os.environ["SSL_CERT_FILE"]
    else:
        os.environ["SSL_CERT_FILE"] = given


def main() -> None:
    gc.disable()  # Imports make many objects and no garbage.
    _import_aiohttp_without_certificates()
    import asyncio

    from sparkgap.checks.known_errors import known_errors
    from sparkgap.state.deployment import Deployment
    from sparkgap.supervisor import log
    from sparkgap.supervisor.supervisor import Supervisor

    known_errors()  # Read now: an upgrade may change or remove the package's files while this process runs.
    gc.freeze()  # Imported objects are never freed, so the collector can skip them, even at exit.
    gc.enable()
    home = Path(sys.argv[1])
    if sys.stdin.read() == "go":
        log.write_to(Deployment(home).supervisor_log)
        asyncio.run(Supervisor(home).run())


if __name__ == "__main__":
    main()
