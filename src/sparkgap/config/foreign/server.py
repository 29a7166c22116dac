"""The server's command line: found in the recipe's script, or else made from its `defaults` as sparkrun makes it."""

import re
from dataclasses import dataclass, field

from sparkgap.config.foreign.document import Document
from sparkgap.config.foreign.template import SIZES, Template

ENGINE_OF_RUNTIME = dict.fromkeys(("", "vllm", "vllm-distributed", "vllm-ray", "eugr-vllm"), "vllm")
ENGINE_OF_RUNTIME["sglang"] = "sglang"
PROGRAM = re.compile(r"(?:/[\w./-]*/)?(?:(vllm|sglang) serve|python[\d.]* (?:-u )?-m (sglang)\.launch_server)(?= |$)")
ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)
SGLANG_FLAGS = {
    "gpu_memory_utilization": "--mem-fraction-static",
    "max_model_len": "--context-length",
    "max_num_seqs": "--max-running-requests",
    "chunked_prefill": "--chunked-prefill-size",
    "expert_parallel": "--ep-size",
    "speculative_draft_model": "--speculative-draft-model-path",
}
# vLLM turns these on unless it is told not to.
NEGATED = (
    *("enable_prefix_caching", "enable_chunked_prefill", "async_scheduling"),
    *("enable_flashinfer_autotune", "scheduler_reserve_full_isl"),
)


@dataclass
class Server:
    engine: str
    entrypoint: list[str]
    args: list[str]
    env: dict[str, str] = field(default_factory=dict)
    # The first word of each other statement in the script.
    beside: list[str] = field(default_factory=list)

    def take(self, *spellings: str) -> str:
        """Remove a flag with its value, and return the last value that it had."""
        kept, value, words = [], "", iter(self.args)
        for word in words:
            flag, equals, given = word.partition("=")
            if flag.replace("_", "-") in spellings:
                value = given if equals else next(words, "")
            else:
                kept.append(word)
        self.args = kept
        return value


def from_script(statements: list[list[str]]) -> Server | None:
    server = None
    env: dict[str, str] = {}
    beside: list[str] = []
    for statement in statements:
        words, assigned = _after_assignments(statement)
        program = PROGRAM.match(" ".join(words[:4]))
        if server is None and program:
            count = program[0].count(" ") + 1
            server = Server(program[1] or program[2], words[:count], words[count:], env | assigned, beside)
        elif server is None and not words:
            env |= assigned if statement[0] == "export" else {}
        elif words[:1] != ["set"]:
            beside.append((words or statement)[0].partition("=")[0])
    return server


def _after_assignments(statement: list[str]) -> tuple[list[str], dict[str, str]]:
    assigned = {}
    for index, word in enumerate(statement):
        if assignment := ASSIGNMENT.fullmatch(word):
            assigned[assignment[1]] = assignment[2]
        elif word not in ("export", "exec", "env"):
            return statement[index:], assigned
    return [], assigned


def from_defaults(engine: str, document: Document, template: Template) -> Server:
    args = []
    for name, value in document.defaults.items():
        if value is None or name in (*SIZES, "model"):
            continue
        flag = (SGLANG_FLAGS if engine == "sglang" else {}).get(name, f"--{name.replace('_', '-')}")
        if isinstance(value, bool):
            args += [flag] if value else [f"--no-{flag[2:]}"] * (engine == "vllm" and name in NEGATED)
        else:
            text = template.value(name, ["defaults", name])
            args += [flag, *(text.split() if re.fullmatch(r"[\d ]+", text) else [text])]
    return Server(engine, [engine, "serve"], args)
