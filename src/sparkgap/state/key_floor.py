"""The `api_key` that this home's gateway last had, or that the user has chosen for it since.

It outlasts the gateway, because each deployment's stored launch knows only the value of its own day. It is the name of
an empty file, as the marks are.
"""

from pathlib import Path

from sparkgap.state.deployment import Deployment

WEAKEST_FIRST = ("off", "auto", "on")


def write(home: Path, value: str) -> None:
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / f"gateway-key={value}").touch(0o600)
    for other in set(WEAKEST_FIRST) - {value}:
        (home / f"gateway-key={other}").unlink(missing_ok=True)


def read(home: Path) -> str:
    """With no record, as after an upgrade, it is the strictest value of the deployments' last launches."""
    values = [value for value in WEAKEST_FIRST if (home / f"gateway-key={value}").exists()]
    values = values or [str(plan.settings["api_key"]) for each in Deployment(home).all() if (plan := each.last_plan())]
    return max(values, key=WEAKEST_FIRST.index, default="off")
