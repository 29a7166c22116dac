"""The `.env` of MiaAI-Lab's scripts for DeepSeek-V4.1-Flash on two Sparks, as sparkgap's settings."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sparkgap.config import loading
from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import nearest, read_text
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.setting import TRUTHS, Scalar
from sparkgap.recipes.words import render

RECIPE = "deepseek-v4.1-flash"
SHARED = {"WORKER": "workers", "FABRIC_PEER": "fabric", "NCCL_RAILS": "max_rails", "PORT": "port"}
SHARED |= {"CONTAINER_RT": "container_runtime"}
SAME_NAME = """
    CONTEXT PARALLEL MAX_TOKENS THINKING REASONING_EFFORT THINKING_BUDGET TEMPERATURE TOP_P TOP_K
    DRAFTS RDMA GRAPHS PREFETCH ENGRAM_AIO REPLAY_FLOOR
    HOST API_KEY SERVED_NAME IMAGE MIN_AVAIL_GIB MEMGUARD_GIB MEMGUARD_HOLD_S MEMGUARD_HARD_GIB
"""
# HOST is among these, so that opening this server to the network opens no other recipe's.
OWN = {name: name.lower() for name in SAME_NAME.split()} | {
    "SIDE": "side_stream",
    "PREFILL_INTERLEAVE_MS": "interleave_ms",
    "WAIT_TIMEOUT": "start_timeout_s",
    "MODEL_ID": "pack",
    "ABLIT": "overlay",
}
FOR_LATER_BUILDS = "for a later build, set the engine's variable under [env] in a copy of the recipe"
REASONS = {
    "HF_TOKEN|HUGGING_FACE_HUB_TOKEN": "tokens are never saved here; use `hf auth login`",
    "HF_CACHE|HF_HOME": "export HF_HOME instead; the models already in that cache are used",
    "POOL": "the published image hangs unless the pool equals the context",
    "ROUND_ROWS": "the kernel kit has nothing for more than the engine's own 16",
    "MASTER_ADDR|MASTER_PORT|SOCKET_IFNAME": "the link and the ports are found at every start",
    "WORKER[2-9]|FABRIC_PEER[2-9]": "only TP=3 uses a third Spark; to add one, run `sparkgap init WORKER WORKER2`",
    "CONTAINER_RT_SUDO": "sparkgap never uses sudo, so Podman runs rootless, with your own images and not root's",
    "CGROUP_PARENT": "to put the ranks in a slice, add --cgroup-parent to `container_options` in a copy of the recipe",
    r"(WORKER_|TF_)?SPILL_\w+": f"the published image cannot keep prompts on disk; {FOR_LATER_BUILDS}",
    r"KV_SHARD\w*": f"the published image keeps the whole KV cache on each Spark; {FOR_LATER_BUILDS}",
    "GRAPH_CAP": "the published image frees no graph; sparkgap restarts it in an idle moment when they grow too large",
    "RDMA_IDLE_S|RDMA_NAP_US": f"the published image's RDMA thread never sleeps; {FOR_LATER_BUILDS}",
    r"TF_FILL_\w+": f"the published image reads each prompt in one pass; {FOR_LATER_BUILDS}",
    r"API_GATEWAY|GATEWAY_\w+": "sparkgap's own gateway is always on, at `host` and `port`",
    "MIN_AVAIL_WAIT_S": "the memory is read once; if a large copy has just ended, run `up` again",
    r"(HEAD_)?NFS_\w+": "no NFS is needed; to use a share all the same, see the `share` setting",
    r"\w+_DIR|LOG_KEEP|LOG_MAX_\w+|CONTAINER_NAME": "sparkgap keeps folders, logs and containers of its own",
    r"(ENGRAM|KIT|TF|INPUTS)_(ID|REVISION|SHARDS|REPO|REF)": "the recipe pins this; copy the recipe to change it",
    r"(GHCR|BASE)_IMAGE|IMAGE_(TAG|DIGEST)|ZIG_\w+": "name another image with `image`, or build one with `dockerfile`",
    "PREPARE|PULL|VERIFY_SHA": "`up` prepares whatever is missing, and verifies every file",
    "DRY_RUN|FOREGROUND": "this is a flag of `sparkgap up`",
    r"(TENSORFOLD|TF_DS|NCCL)_\w+": "to pass a variable to the engine, add it to [env] in a copy of the recipe",
}
# The scripts pinned this commit, which has since left the hub, and at first named the repository without `EXL3-`.
WITHDRAWN = "6d54be4fca338d79b17c3b03cc9a423bb3ac6718"
V1_1 = "Mia-AiLab/DeepSeek-V4.1-Flash-1017-EXL3-EAQ-v1.1-2.9-bpw"
V1_1_REVISION = "aee640e2afba93be683bb5b9b420115fe7fbac20"
OVERLAY = "drowzeys/keys-DeepSeek-V4.1-Flash-1017-Abliterated@{revision}/exl3_wo_b_l10_35_mia29.safetensors"
OVERLAY_REVISION = "0bdc2036113c4fdda38ef6005b3cbc0bc0dfa0f0"

ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z_][A-Za-z0-9_]{0,99})\s*=\s*(.*)")
QUOTED = re.compile(r"""(?:"([^"]*)"|'([^']*)'|[\u2018\u201c]([^\u2019\u201d]*)[\u2019\u201d])\s*(?:#.*)?""")


@dataclass(frozen=True)
class Imported:
    shared: dict[str, Scalar] = field(default_factory=dict)  # settings of every recipe
    own: dict[str, Scalar] = field(default_factory=dict)  # settings of RECIPE
    ignored: dict[str, str] = field(default_factory=dict)  # a name, or a line's number, and why; never a value

    @property
    def assignments(self) -> list[str]:
        """The settings of every recipe, as `--set` takes them."""
        return [f"{name}={render(value)}" for name, value in self.shared.items()]

    @property
    def summary(self) -> str:
        taken = ", ".join(f"{name}={render(value)}" for name, value in (self.shared | self.own).items())
        lines = [f"Imported: {taken}"] if taken else []
        return "\n".join([*lines, *(f"Not imported: {name}: {reason}" for name, reason in self.ignored.items())])


def read(path: Path) -> Imported:
    imported, recipe = Imported(), loading.load(RECIPE).recipe
    values, lines = _assignments(path, imported.ignored)
    for name, flaw, fix in _obstacles(values, recipe):
        raise SparkgapError(f"{path}:{lines[name]}: {name} {flaw}.", fix=fix)
    values.pop("TP", None)
    _model(values, recipe, imported.ignored)
    _key(values, imported.ignored)
    _overlay(values)
    declared = recipe.all_settings
    for name, text in values.items():
        if not (setting := (SHARED | OWN).get(name)):
            imported.ignored[name] = _reason(name)
            continue
        try:
            value = declared[setting].parse(text)
        except ValueError as error:
            where = f"{path}:{lines.get(name) or lines['MODEL_REVISION']}"
            raise SparkgapError(f"{where}: {name} cannot be {text[:80]!r}.", fix=f"{error}.") from error
        (imported.shared if name in SHARED else imported.own)[setting] = value
    return imported


def _assignments(path: Path, ignored: dict[str, str]) -> tuple[dict[str, str], dict[str, int]]:
    """As the scripts read it: nothing is expanded, the first value of a name counts, and an empty one is no value."""
    values: dict[str, str] = {}
    lines: dict[str, int] = {}
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if not (found := ASSIGNMENT.fullmatch(line)):
            ignored[f"line {number}"] = "it is not NAME=value"
        elif (first := lines.setdefault(found[1], number)) != number:
            ignored[f"line {number}"] = f"{found[1]} is already set on line {first}, and the first one counts"
        elif value := _unquoted(found[2]):
            values[found[1]] = value
    if ignored and not lines:
        raise SparkgapError(f"{path}: no line is NAME=value.", fix="name the .env file that lies beside start.sh.")
    return values, lines


def _unquoted(text: str) -> str:
    quoted = QUOTED.fullmatch(text)
    return ("".join(quoted.groups("")) if quoted else text.partition("#")[0]).strip()


def _is_on(values: dict[str, str], name: str) -> bool:
    return TRUTHS.get(values.get(name, "0").lower(), False)


def _obstacles(values: dict[str, str], recipe: Recipe) -> Iterator[tuple[str, str, str]]:
    """Yields each name that picks weights or nodes which the import cannot give, with the flaw and the fix."""
    for name in ("ABLIT", "EAQ_V1_1"):
        if values.get(name, "0").lower() not in TRUTHS:
            yield name, f"cannot be {values[name][:80]!r}", "it must be 0 or 1."
    if values.get("TP", "2") != "2":
        fix = "remove that line to use two. `sparkgap recipes` lists the recipes for more."
        yield "TP", f"is {values['TP'][:80]!r}, and {RECIPE} runs on two Sparks", fix
    if _is_on(values, "EAQ_V1_1") and not values.keys() & {"MODEL_ID", "IMAGE"}:
        fix = "add IMAGE=NAME with the image that your scripts have built, or remove that line to serve the v1 pack."
        yield "EAQ_V1_1", "picks the v1.1 pack, which the published image cannot load", fix
    engram = recipe.inputs["engram"]
    for name, pinned in (("ENGRAM_ID", engram.hub), ("ENGRAM_REVISION", engram.revision)):
        if not pinned.startswith(values.get(name, "")):
            fix = "remove that line, and change [inputs.engram] in a copy of the recipe."
            yield name, f"picks other Engram tables than the recipe's, {pinned}", fix


def _model(values: dict[str, str], recipe: Recipe, ignored: dict[str, str]) -> None:
    """MODEL_ID, MODEL_REVISION and EAQ_V1_1 make one setting, or none where they mean the recipe's own pack."""
    given = {name: values.pop(name) for name in ("MODEL_ID", "MODEL_REVISION") if name in values}
    newer = _is_on(values, "EAQ_V1_1")
    values.pop("EAQ_V1_1", None)
    model = given.get("MODEL_ID", V1_1 if newer else recipe.model)
    revision = given.get("MODEL_REVISION", V1_1_REVISION if model == V1_1 else "")
    if newer and model != V1_1:
        ignored["EAQ_V1_1"] = "MODEL_ID names the pack, and goes first"
    same_model = model in (recipe.model, recipe.model.replace("EXL3-", ""))
    if same_model and revision in ("", recipe.model_revision, WITHDRAWN):
        ignored.update(dict.fromkeys(given, f"the recipe serves this pack already, at {recipe.model_revision[:8]}"))
    else:
        values["MODEL_ID"] = f"{model}@{revision}" if revision else model


def _key(values: dict[str, str], ignored: dict[str, str]) -> None:
    """API_KEY is 0 or 1, but someone may have taken it for the place to put a key."""
    key = values.pop("API_KEY", "").lower()
    if TRUTHS.get(key) is False:
        ignored["API_KEY"] = "a file never turns the key off; to serve anyone, run `sparkgap up --set api_key=off`"
    elif key:
        values["API_KEY"] = "on"
        if key not in TRUTHS:
            ignored["API_KEY"] = "a key is required, but it is sparkgap's own: `sparkgap key` prints it"


def _overlay(values: dict[str, str]) -> None:
    if _is_on(values, "ABLIT"):
        values["ABLIT"] = OVERLAY.format(revision=values.pop("ABLIT_REVISION", OVERLAY_REVISION))
    else:
        values.pop("ABLIT", None)


def _reason(name: str) -> str:
    if reason := next((reason for names, reason in REASONS.items() if re.fullmatch(names, name)), None):
        return reason
    meant = nearest(name, [known.lower() for known in SHARED | OWN], 0.8)
    return "it has no meaning here" + (f"; did you mean {meant.upper()}?" if meant else "")
