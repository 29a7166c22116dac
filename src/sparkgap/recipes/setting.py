"""One setting's declaration, and the settings that every recipe has."""

import functools
import ipaddress
import math
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, field_validator, model_validator

from sparkgap.core.value import Value
from sparkgap.recipes.words import FOLDER, HUB_ID, IMAGE, REVISION, Word, fitted, render


def _scalar(value: object) -> bool | int | float | str:
    if not isinstance(value, bool | int | float | str):
        raise ValueError("it must be text, a number, true or false")
    return value


Scalar = Annotated[bool | int | float | str, PlainValidator(_scalar)]
TYPE_SPELLINGS = {"integer": "int", "number": "float", "boolean": "bool", "string": "str"}
IPV4 = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}"
TRUTHS = dict.fromkeys(("true", "on", "yes", "1"), True) | dict.fromkeys(("false", "off", "no", "0"), False)


class Setting(Value):
    type: Literal["int", "float", "bool", "str"] | None = None
    default: Scalar
    help: str = ""
    choices: list[Scalar] = []
    min: float | None = None
    max: float | None = None
    tune: list[Scalar] = []
    # What the engine gets while the setting is on, that is neither false, 0 nor empty.
    args: list[Word] = []
    env: dict[str, Word] = {}
    args_if_off: list[Word] = []

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, declared: Any) -> Any:
        return declared if isinstance(declared, dict) else {"default": declared}

    @field_validator("type", mode="before")
    @classmethod
    def _accept_long_names(cls, name: Any) -> Any:
        return TYPE_SPELLINGS.get(str(name), name)

    @model_validator(mode="after")
    def _check_own_values(self) -> Self:
        for value in (self.default, *self.tune):
            self.parse(value)
        return self

    @property
    def kind(self) -> str:
        return self.type or type(self.default).__name__

    def parse(self, given: Scalar) -> Scalar:
        """The value that `given` spells. A ValueError says what it should have been."""
        value = self._convert(render(given))
        if self.choices and value not in self.choices:
            raise ValueError(f"it must be one of: {', '.join(render(each) or '(empty)' for each in self.choices)}")
        if isinstance(value, int | float) and self.min is not None and value < self.min:
            raise ValueError(f"it must be at least {self.min:.10g}")
        if isinstance(value, int | float) and self.max is not None and value > self.max:
            raise ValueError(f"it must be at most {self.max:.10g}")
        return value

    def _convert(self, text: str) -> Scalar:
        try:
            if self.kind == "bool":
                return TRUTHS[text.strip().lower()]
            if self.kind == "int":
                return int(text)
            if self.kind == "float" and math.isfinite(number := float(text)):
                return number
            if self.kind == "str" and b"\0" not in text.encode():
                return text.strip() if self.choices else text
        except (KeyError, ValueError):
            pass
        wanted = {"bool": "true or false", "int": "a whole number", "float": "a number", "str": "UTF-8 text"}
        raise ValueError(f"it must be {wanted[self.kind]}")


class FormedSetting(Setting):
    """Empty, or text of one form."""

    pattern: str
    wanted: str

    def parse(self, given: Scalar) -> Scalar:
        text = str(super().parse(given)).strip()
        return text and fitted(os.path.expanduser(text), self.pattern, self.wanted)


def _about(default: Scalar, help: str, **limits: Any) -> Any:
    return Field(default, description=help, json_schema_extra=limits)


# Admission allows this much more than a prompt's expected memory, and the memory plan follows it.
ADMISSION_MARGIN = 1.1


class Common(Value):
    """The settings that every recipe has. A recipe may give them other defaults."""

    workers: str = _about("", "SSH targets of the other nodes, comma-separated, in rank order")
    host: str = _about("127.0.0.1", "Address that the gateway listens on; 0.0.0.0 is every address")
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

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def needs_key(self) -> bool:
        return self.api_key == "on" or (self.api_key == "auto" and not self.on_loopback)

    @property
    def worker_list(self) -> list[str]:
        return self.workers.replace(",", " ").split()

    @classmethod
    def of(cls, values: Mapping[str, Scalar]) -> "Common":
        return cls.model_validate({name: values[name] for name in cls.model_fields if name in values})


def _formed(help: str, pattern: str, wanted: str) -> Any:
    return _about("", help, pattern=pattern, wanted=wanted)


class Extras(Value):
    """More settings of every recipe. One that uses such a name as a placeholder of its own keeps it for that."""

    image: str = _formed("Another image in place of the recipe's", IMAGE, "an image name such as `org/name:tag`")
    dockerfile: str = _formed("Your own Dockerfile, built once on the head, for the image", FOLDER, "an absolute path")
    pack: str = _formed(
        "Another model in place of the recipe's",
        f"{FOLDER}|{HUB_ID}(@{REVISION})?",
        "ORG/NAME@REVISION, or an absolute folder",
    )
    overlay: str = _formed(
        "A safetensors file whose tensors replace the model's",
        rf"({FOLDER}|{HUB_ID}@\w[\w.-]*/.+)\.safetensors",
        "ORG/NAME@REVISION/FILE.safetensors, or such a file's absolute path",
    )
    share: str = _formed("Where workers see the head's hub cache; empty: they get copies", FOLDER, "an absolute folder")
    fabric: str = _formed(
        "Addresses on the subnet that the ranks are to use; empty: found at every start",
        f"{IPV4}([, ]+{IPV4})*",
        "IPv4 addresses, with commas between them",
    )
    max_rails: int = _about(2, "The most RDMA rails to use", min=1, max=2)
    waive: str = _about("", "Ids of findings that are not to stop a launch, comma-separated")

    @property
    def waived(self) -> list[str]:
        return self.waive.lower().replace(",", " ").split()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@functools.cache
def common_settings() -> Mapping[str, Setting]:
    return {
        name: (FormedSetting if "pattern" in limits else Setting).model_validate(
            {"default": field.default, "help": field.description, **limits}
        )
        for name, field in (Common.model_fields | Extras.model_fields).items()
        if isinstance(limits := field.json_schema_extra, dict)
    }


def parse_setting(name: str, setting: Setting, given: Scalar) -> Scalar:
    """`Setting.parse`, and the rules of the common settings that hold addresses."""
    value = setting.parse(given)
    if name == "workers":
        targets = str(value).replace(",", " ").split()
        # ssh would read a leading dash as an option, and hands the name to a shell for ProxyCommand.
        if not all(re.fullmatch(r"\w[\w.@:%/+\[\]-]*", target, re.ASCII) for target in targets):
            raise ValueError("it must be SSH targets such as `spark-b` or `me@10.0.0.2`, with commas between them")
        if len(set(targets)) < len(targets):
            raise ValueError("it must name each worker once")
        return ",".join(targets)
    if name == "host":
        if not re.fullmatch(r"[A-Za-z0-9.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", str(value).strip()):
            raise ValueError("it must be an address of this machine, with no port")
        return str(value).strip()
    return value
