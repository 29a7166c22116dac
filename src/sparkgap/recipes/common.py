"""The settings that every recipe has. A recipe may give them other defaults."""

import functools
import ipaddress
import math
import re
from collections.abc import Callable, Mapping
from os.path import expanduser
from typing import Any

from pydantic import Field

from sparkgap.core.value import Value
from sparkgap.recipes.setting import Scalar, Setting
from sparkgap.recipes.words import FOLDER, HUB_ID, IMAGE, REVISION, require_form

IPV4 = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}"
# Admission allows this much more than a prompt's expected memory, and the memory plan follows it.
ADMISSION_MARGIN = 1.1
DEFAULT_NAME = "default"  # of the deployment that is started with no --name
ACCESS_SETTINGS = ("host", "port", "api_key")  # All deployments share them, as they share the gateway.


class CommonSetting(Setting):
    # A recipe that uses this name as a placeholder of its own keeps it for that. Every new setting must allow it.
    takeable: bool = False
    normalize: Callable[[str], str] | None = None  # It raises a ValueError that says what the text should be.

    def parse(self, given: Scalar) -> Scalar:
        value = super().parse(given)
        return self.normalize(str(value).strip()) if self.normalize else value


def _workers(text: str) -> str:
    targets = text.replace(",", " ").split()
    # ssh would read a leading dash as an option, and hands the name to a shell for ProxyCommand.
    if not all(re.fullmatch(r"\w[\w.@:%/+\[\]-]*", target, re.ASCII) for target in targets):
        raise ValueError("it must be SSH targets such as `spark-b` or `me@10.0.0.2`, with commas between them")
    if len(set(targets)) < len(targets):
        raise ValueError("it must name each worker once")
    return ",".join(targets)


def _host(text: str) -> str:
    pattern = r"[A-Za-z0-9.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*"
    return require_form(text, pattern, "an address of this machine, with no port")


def _field(default: Scalar, help: str, **more: Any) -> Any:
    """Declares a field of CommonSettings. `more` holds keys of CommonSetting."""
    return Field(default, json_schema_extra={"type": type(default).__name__, "default": default, "help": help, **more})


def _optional(help: str, form: str, wanted: str) -> Any:
    """Declares a takeable setting that is empty, or text of one form."""
    return _field("", help, takeable=True, normalize=lambda text: text and require_form(expanduser(text), form, wanted))


class CommonSettings(Value):
    workers: str = _field("", "SSH targets of the other nodes, comma-separated, in rank order", normalize=_workers)
    host: str = _field("127.0.0.1", "Address that the gateway listens on; 0.0.0.0 is every address", normalize=_host)
    port: int = _field(8888, "Port that the gateway listens on", min=1, max=65535)
    api_key: str = _field("auto", "Whether clients need the key; auto: off loopback", choices=["auto", "on", "off"])
    served_name: str = _field("", "The model's name in the API; empty: the name that the recipe gives it")
    container_runtime: str = _field("auto", "auto: Docker if it answers", choices=["auto", "docker", "podman"])
    min_avail_gib: float = _field(0.0, "Memory that each node must have available to start", min=0)
    memguard_gib: float = _field(2.5, "The guard's floor; 0 turns the guard off", min=0)
    memguard_hold_s: float = _field(4.0, "How long memory may stay under the floor", min=0)
    memguard_hard_gib: float = _field(1.0, "Under this the guard kills the rank at once", min=0)
    admission: bool = _field(True, "Hold back or refuse prompts that would reach the floor")
    prompt_kib: float = _field(0.0, "Memory that a prompt token takes beyond the idle server's, if known", min=0)
    start_timeout_s: float = _field(3600.0, "How long a start may take", min=1)
    stall_s: float = _field(60.0, "Time without progress before a hang is suspected; longer in a prefill", min=0.1)
    prefill_tok_s: float = _field(200.0, "The slowest prefill that is not a hang, in tokens a second", min=0.1)
    max_restarts: int = _field(5, "Restarts in a row before the supervisor gives up", min=0)
    keepalive_s: float = _field(15.0, "Longest silence on a stream", min=0.05)
    hold_s: float = _field(30.0, "How long a request waits for a start; unless set, a stream waits it out", min=0)
    drain_s: float = _field(60.0, "How long `restart` and `down` let live requests finish", min=0)
    image: str = _optional("Another image in place of the recipe's", IMAGE, "an image name such as `org/name:tag`")
    dockerfile: str = _optional(
        "Your own Dockerfile, built once on the head, for the image", FOLDER, "an absolute path"
    )
    pack: str = _optional(
        "Another model in place of the recipe's",
        f"{FOLDER}|{HUB_ID}(@{REVISION})?",
        "ORG/NAME@REVISION, or an absolute folder",
    )
    overlay: str = _optional(
        "A safetensors file whose tensors replace the model's",
        rf"({FOLDER}|{HUB_ID}@\w[\w.-]*/.+)\.safetensors",
        "ORG/NAME@REVISION/FILE.safetensors, or such a file's absolute path",
    )
    mods_dir: str = _optional(
        "One more folder in which to seek an imported recipe's mods", FOLDER, "an absolute folder"
    )
    share: str = _optional(
        "Where workers see the head's hub cache; empty: they get copies", FOLDER, "an absolute folder"
    )
    fabric: str = _optional(
        "Addresses on the subnet that the ranks are to use; empty: found at every start",
        f"{IPV4}([, ]+{IPV4})*",
        "IPv4 addresses, with commas between them",
    )
    max_rails: int = _field(2, "The most RDMA rails to use", min=1, max=2, takeable=True)
    waive: str = _field("", "Ids of findings that are not to stop a launch, comma-separated", takeable=True)
    max_requests: int = _field(0, "Requests at the engine at once; 0: its number of streams", min=0, takeable=True)

    @property
    def stream_hold_s(self) -> float:
        """Keep-alives let a stream wait as long as a start takes, so only a `hold_s` that was set limits it."""
        return self.hold_s if "hold_s" in self.model_fields_set else math.inf

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def needs_key(self) -> bool:
        return self.api_key == "on" or (self.api_key == "auto" and not self.on_loopback)

    @property
    def worker_list(self) -> list[str]:
        return self.workers.replace(",", " ").split()

    @property
    def waived(self) -> list[str]:
        return self.waive.lower().replace(",", " ").split()


@functools.lru_cache(maxsize=16)  # The gateway asks several times for each request.
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@functools.cache
def common_settings() -> Mapping[str, CommonSetting]:
    fields = CommonSettings.model_fields
    return {name: CommonSetting.model_validate(field.json_schema_extra) for name, field in fields.items()}


def reserved_settings() -> list[str]:
    """Returns the names that mean the same in every recipe."""
    return [name for name, setting in common_settings().items() if not setting.takeable]
