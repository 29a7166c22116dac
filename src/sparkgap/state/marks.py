"""A second record of what `down` has to stop, for when the state file is lost or damaged.

Each fact is the name of an empty file, so there is no content that a power cut or a full disk could cut short.
"""

from pathlib import Path
from urllib.parse import quote, unquote

from sparkgap.state.records import State


def write(state_folder: Path, state: State) -> None:
    facts = [("worker", host) for host in state.workers]
    facts += [("supervisor", state.supervisor), ("protocol", str(state.protocol))] if state.supervisor else []
    (folder := state_folder / "marks").mkdir(mode=0o700, parents=True, exist_ok=True)
    wanted, found = {folder / f"{kind}={quote(value, safe='')}" for kind, value in facts}, set(folder.iterdir())
    for path in wanted - found:
        path.touch(0o600)
    for path in found - wanted:
        path.unlink()


def read(state_folder: Path) -> State:
    """Returns a state that has only the supervisor and the workers."""

    def values(kind: str) -> list[str]:
        return sorted(unquote(path.name.partition("=")[2]) for path in state_folder.glob(f"marks/{kind}=*"))

    protocol = next((int(value) for value in values("protocol") if value.isdecimal()), None)
    return State(supervisor=next(iter(values("supervisor")), ""), protocol=protocol, workers=values("worker"))
