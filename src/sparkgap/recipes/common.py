"""The settings that every recipe has. A recipe may give them other defaults."""

import functools
import ipaddress
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import Field

from sparkgap.core.value import Value
from sparkgap.recipes.setting import Scalar, Setting
from sparkgap.recipes.words import FOLDER, HUB_ID, IMAGE, REVISION, fitted

IPV4 = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}"
# Admission allows this much more than a prompt's expected memory, and the memory plan follows it.
ADMISSION_MARGIN = 1.1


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
    return fitted(text, pattern, "an address of this machine, with no port")


def _about(default: Scalar, help: str, **more: Any) -> Any:
    return Field(default, description=help, json_schema_extra=more)


def _optional(help: str, pattern: str, wanted: str) -> Any:
    """A takeable setting that is empty, or text of one form."""
    return _about(
        "", help, takeable=True, normalize=lambda text: text and fitted(os.path.expanduser(text), pattern, wanted)
    )


class CommonSettings(Value):
    workers: str = _about("", "SSH targets of the other nodes, comma-separated, in rank order", normalize=_workers)
    host: str = _about("127.0.0.1", "Address that the gateway listens on; 0.0.0.0 is every address", normalize=_host)
    port: int = _about(8888, "Port that the gateway listens on", min=1, max=65535)
    api_key: str = _about("auto", "Whether clients need the key; auto: off loopback", choices=["auto", "on", "off"])
    served_name: str = _about("", "The model's name in the API; empty: the name that the recipe gives it")
    container_runtime: str = _about("auto", "auto: Docker if it answers", choices=["auto", "docker", "podman"])
    min_avail_gib: float = _about(0.0, "Memory that each node must have available to start", min=0)
    memguard_gib: float = _about(2.5, "The guard's floor; 0 turns the guard off", min=0)
    memguard_hold_s: float = _about(4.0, "How long memory may stay under the floor", min=0)
    memguard_hard_gib: float = _about(1.0, "Under this the guard kills the rank at once", min=0)
    admission: bool = _about(True, "Hold back or refuse prompts that would reach the floor")
    prompt_kib: float = _about(0.0, "Memory that a prompt token takes beyond the idle server's, if known", min=0)
    start_timeout_s: float = _about(3600.0, "How long a start may take", min=1)
    stall_s: float = _about(60.0, "Time without progress before a hang is suspected; longer in a prefill", min=0.1)
    prefill_tok_s: float = _about(200.0, "The slowest prefill that is not a hang, in tokens a second", min=0.1)
    max_restarts: int = _about(5, "Restarts in a row before the supervisor gives up", min=0)
    keepalive_s: float = _about(15.0, "Longest silence on a stream", min=0.05)
    hold_s: float = _about(30.0, "How long a request waits for a server that is not ready", min=0)
    drain_s: float = _about(60.0, "How long `restart` lets live requests finish", min=0)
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
    share: str = _optional(
        "Where workers see the head's hub cache; empty: they get copies", FOLDER, "an absolute folder"
    )
    fabric: str = _optional(
        "Addresses on the subnet that the ranks are to use; empty: found at every start",
        f"{IPV4}([, ]+{IPV4})*",
        "IPv4 addresses, with commas between them",
    )
    max_rails: int = _about(2, "The most RDMA rails to use", min=1, max=2, takeable=True)
    waive: str = _about("", "Ids of findings that are not to stop a launch, comma-separated", takeable=True)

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


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@functools.cache
def common_settings() -> Mapping[str, CommonSetting]:
    return {
        name: CommonSetting.model_validate({"default": field.default, "help": field.description, **more})
        for name, field in CommonSettings.model_fields.items()
        if isinstance(more := field.json_schema_extra, dict)
    }


def reserved_settings() -> list[str]:
    """The names that mean the same in every recipe."""
    return [name for name, setting in common_settings().items() if not setting.takeable]
