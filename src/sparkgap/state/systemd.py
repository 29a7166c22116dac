"""A systemd user unit that runs `sparkgap up --foreground` after every boot, or `service run` for several models."""

import getpass
import itertools
import os
import re
import shlex
import sys
from pathlib import Path

from sparkgap.config.request import PREFIX, Request, parse_assignments
from sparkgap.node import programs
from sparkgap.node.disk import write_whole
from sparkgap.recipes.common import DEFAULT_NAME
from sparkgap.state import boot_list

UNIT = "sparkgap.service"
TEMPLATE = Path(__file__).with_name(UNIT).read_text()  # now, since an upgrade may remove it under a supervisor
# What decides where things are. Never a token: the model is in the cache by then, or `hf auth login` has stored one.
CARRIED = ["PATH", "HF_HOME", "HF_HUB_CACHE", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME", "DOCKER_HOST"]
# The lines of a unit that hold a request, and the one that says whose it is.
COMMAND = re.compile(r'^(?P<start>ExecStart=.* "sparkgap" "up" )(?P<recipe>"[^"]*")(?P<options>.*)\n', re.MULTILINE)
VARIABLE = re.compile(rf'^Environment="{PREFIX}(?!HOME=).*\n', re.MULTILINE)
HOME = re.compile(r'^Environment="(?:SPARKGAP_HOME|XDG_STATE_HOME)=.*', re.MULTILINE)


def unit_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "systemd/user" / UNIT


def _quoted(text: str) -> str:
    plain = "".join(f"\\x{ord(c):02x}" if c in '\\"' or ord(c) < 32 else c for c in text)
    return f'"{plain.replace("%", "%%")}"'


def _unquoted(text: str) -> list[str]:
    """Returns the quoted words of a unit's lines."""
    words = (word.replace("%%", "%") for word in re.findall(r'"([^"]*)"', text))
    return [re.sub(r"\\x([0-9a-f]{2})", lambda code: chr(int(code[1], 16)), word) for word in words]


def unit_text(request: Request | None) -> str:
    """With no request, the unit serves the boot list."""
    environment = {name: os.environ[name] for name in CARRIED if name in os.environ}
    arguments = ["-P", "-m", "sparkgap"]
    if request:
        arguments += ["up", request.recipe, "--foreground", "--yes"]
        arguments += [word for name, value in request.given.items() for word in ("--set", f"{name}={value}")]
        environment |= {PREFIX + name.upper(): value for name, value in request.environment.items()}
    else:
        arguments += ["service", "run"]
    if home := os.environ.get("SPARKGAP_HOME"):
        environment["SPARKGAP_HOME"] = str(Path(home).expanduser().resolve())
    return TEMPLATE.format(
        command=" ".join([_quoted(sys.executable), *(_quoted(word).replace("$", "$$") for word in arguments)]),
        environment="\n".join(f"Environment={_quoted(f'{name}={value}')}" for name, value in environment.items()),
    )


def install(requests: dict[str, Request]) -> list[str]:
    """Writes, enables and starts the unit for these deployments. Returns the commands that are left for the user."""
    if alone := requests.keys() == {DEFAULT_NAME}:
        boot_list.delete()
    else:
        boot_list.save(requests)
    _write(unit_text(requests[DEFAULT_NAME] if alone else None))
    left = _systemctl(["daemon-reload"], ["enable", "--now", UNIT])
    # Without lingering, a user's units run only between login and logout.
    if not Path("/var/lib/systemd/linger", getpass.getuser()).exists():
        left.append(shlex.join(["sudo", "loginctl", "enable-linger", getpass.getuser()]))
    return left


def _own_unit() -> str:
    """Returns the installed unit, unless it is another home's."""
    text = unit_path().read_text(errors="replace") if unit_path().exists() else ""
    return text if HOME.findall(text) == HOME.findall(unit_text(None)) else ""


def listed() -> dict[str, Request]:
    """Returns what the unit serves, by deployment."""
    if not (command := COMMAND.search(text := _own_unit())):
        return boot_list.load() if text else {}
    recipe, *words = _unquoted((command["recipe"] + command["options"]).replace("$$", "$"))
    given = parse_assignments([value for flag, value in itertools.pairwise(words) if flag == "--set"])
    variables = parse_assignments(_unquoted("".join(VARIABLE.findall(text))))
    environment = {name.removeprefix(PREFIX).lower(): value for name, value in variables.items()}
    return {DEFAULT_NAME: Request(recipe=recipe, given=given, environment=environment)}


def serves(name: str, request: Request) -> bool:
    return listed().get(name) in (request, boot_list.with_todays_access(name, request))


def difference(name: str, request: Request) -> str:
    """Returns what to tell the user if there is a unit, and it would not bring this launch back."""
    if not (requests := listed()) or serves(name, request):
        return ""
    if name not in requests:
        return "After a boot, the systemd unit does not serve this model. `sparkgap service install` adds it."
    return "After a boot, the systemd unit serves another launch. `sparkgap service install` makes it this one."


def follow(name: str, request: Request) -> bool:
    """Gives a unit for the same recipe this launch's settings, and keeps its other lines. Returns whether it did."""
    if name not in (requests := listed()) or requests[name].recipe != request.recipe or serves(name, request):
        return False
    if command := COMMAND.search(text := _own_unit()):
        ours = COMMAND.search(wanted := unit_text(request))
        assert ours
        line = f"{command['start']}{ours['recipe']}{ours['options']}\n{''.join(VARIABLE.findall(wanted))}"
        _write(COMMAND.sub(lambda _: line, VARIABLE.sub("", text), count=1))
    else:
        boot_list.save(requests | {name: request})
    return True


def reload() -> None:
    _systemctl(["daemon-reload"])


def _write(text: str) -> None:
    write_whole(unit_path().resolve(), text, mode=0o644)  # systemd warns of any other mode


def remove() -> bool:
    """Stops and deletes the unit. Returns whether there was one."""
    if not unit_path().exists():
        return False
    _systemctl(["disable", "--now", UNIT])
    (unit_path().parent / "default.target.wants" / UNIT).unlink(missing_ok=True)
    unit_path().unlink()
    boot_list.delete()
    reload()
    return True


def _systemctl(*steps: list[str]) -> list[str]:
    """Runs the steps in order. Returns the one that failed and those after it, as shell commands."""
    commands = [["systemctl", "--user", *step] for step in steps]
    while commands and programs.run(*commands[0], timeout_s=340)[0]:
        commands.pop(0)
    return [shlex.join(command) for command in commands]
