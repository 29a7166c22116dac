"""What `verify` and `bench` store and print as JSON.

Every later release must open these files: add fields with defaults, and never rename or remove one.
"""

from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

FORMAT = 1

Rate = Annotated[float, Field(gt=1e-6, lt=1e15)]
Samples = Annotated[tuple[Rate, ...], Field(min_length=1)]
Count = Annotated[int, Field(gt=0, lt=2**31)]

# Why a check did not pass: the server is at fault, the model answered badly, the feature is not there,
# the recipe declares the limit, or the check could not be made.
Cause = Literal["server", "model", "absent", "known", "untested"]


class Record(BaseModel):
    """Unlike the project's other values, it passes over unknown fields, which a later release may have added."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Setup(Record):
    """What was measured. Only the first three are known for a server that sparkgap did not start."""

    url: str = ""
    model: str = ""
    engine: str = ""
    recipe: str = ""
    image: str = ""
    revisions: dict[str, str] = {}
    settings: dict[str, str] = {}
    nodes: tuple[str, ...] = ()
    gpu_clocks_mhz: dict[str, int] = {}


class CheckResult(Record):
    name: str
    result: Literal["pass", "fail", "skip"]
    detail: str
    cause: Cause | None = None
    seconds: float = 0


class TaskResult(Record):
    name: str
    group: str
    right: bool
    reply: str
    cut_off: bool = False


class NeedleResult(Record):
    tokens: Count
    found: dict[str, bool]
    seconds: float
    low_water_gib: dict[str, float] = {}


class Speculation(Record):
    step_ms: float
    tokens_per_step: float
    acceptance: float
    acceptance_by_position: tuple[float, ...] = ()


class DecodeResult(Record):
    kind: str
    streams: Count
    per_stream_tok_s: Rate
    total_tok_s: Rate
    total_samples: Samples
    first_token_ms: float
    gap_p50_ms: float
    gap_p99_ms: float
    speculation: Speculation | None = None
    reply: str = ""

    @property
    def label(self) -> str:
        return decode_label(self.kind, self.streams)


class PrefillResult(Record):
    size: Count
    prompts: Count = 1  # that were sent at once, and hold `tokens` between them
    tokens: Count
    tok_s: Rate
    samples: Samples
    first_token_s: float
    low_water_gib: dict[str, float] = {}

    @property
    def label(self) -> str:
        return prefill_label(self.size, self.prompts)


class Workload(Record):
    kinds: tuple[str, ...]
    streams: tuple[int, ...]
    reply_tokens: int
    prefill_sizes: tuple[int, ...]
    prefill_prompts: tuple[int, ...] = (1,)
    repeats: int
    # Once this long has passed no third repeat starts, which keeps a quick run quick on a slow server.
    enough_s: float | None = None


class Reference(Record):
    """A speed from elsewhere, for the result with the same label."""

    label: str
    tok_s: Rate
    source: str


class Run(Record):
    format: int = FORMAT
    id: str
    sparkgap: str
    started: AwareDatetime
    seconds: float
    setup: Setup


class VerifyRun(Run):
    command: Literal["verify"] = "verify"
    checks: Annotated[tuple[CheckResult, ...], Field(min_length=1)]
    tasks: tuple[TaskResult, ...] = ()
    needles: tuple[NeedleResult, ...] = ()

    @property
    def failures(self) -> list[CheckResult]:
        return [check for check in self.checks if check.result == "fail"]


class BenchRun(Run):
    command: Literal["bench"] = "bench"
    workload: Workload
    decode: tuple[DecodeResult, ...]
    prefill: tuple[PrefillResult, ...]
    published: tuple[Reference, ...] = ()
    last: tuple[Reference, ...] = ()
    failure: str = ""  # why the run ended early, with only the results up to there
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def speeds(self) -> dict[str, float]:
        return {row.label: row.total_tok_s for row in self.decode} | {row.label: row.tok_s for row in self.prefill}

    @property
    def samples(self) -> dict[str, tuple[float, ...]]:
        """Each result's speed in every repeat, by label."""
        return {row.label: row.total_samples for row in self.decode} | {row.label: row.samples for row in self.prefill}


AnyRun = VerifyRun | BenchRun


def decode_label(kind: str, streams: int) -> str:
    return f"{kind}, {streams} stream{'s' * (streams > 1)}"


def prefill_label(tokens: int, prompts: int = 1) -> str:
    return f"prefill {size_label(tokens, prompts)}"


def size_label(tokens: int, prompts: int = 1) -> str:
    size = f"{tokens // 1024}K" if tokens % 1024 == 0 else f"{tokens:,}"
    return size if prompts == 1 else f"{size} in {prompts} prompts"
