"""The recipes that could serve a model, before their nodes, context and memory are decided."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit

from sparkgap.checkpoint.contents import ENGRAM_TABLE
from sparkgap.checks.context import Family, families
from sparkgap.checks.rules.failures import ENGRAM_RELEASE
from sparkgap.config import loading
from sparkgap.core.errors import SparkgapError
from sparkgap.core.finding import Finding
from sparkgap.deploy.builder.knowledge import CatalogEntry, first_match, knowledge
from sparkgap.deploy.builder.model import OWN_RECIPE, TEMPLATE, Model
from sparkgap.recipes.recipe_file import CATALOG

HERE = Path(__file__).parent
MOST_NODES = 16
TRUST = "--trust-remote-code"
# A catalog recipe's facts about its own checkpoint, which say nothing of another.
OF_ITS_OWN_MODEL = ("name", "description", "source", "run_on", "published")


@dataclass
class Draft:
    document: Any  # of tomlkit, which keeps the comments for whoever edits the saved recipe
    nodes: list[int]  # the numbers of nodes that it may have
    reasons: list[str]
    warnings: list[Finding] = field(default_factory=list)
    in_catalog: bool = False  # Its flags were chosen together, so only its context may be lowered.

    @property
    def may_pipeline(self) -> bool:
        return not (self.in_catalog or self.document.get("plugin"))

    def add_args(self, *words: str) -> None:
        self.document["args"].add_line(*words)


def for_sparks(model: Model) -> list[Draft]:
    entries = [entry for entry in knowledge().catalog if entry.matches(model)]
    return [_from_catalog(model, entry) for entry in entries] or [on_vllm(model)]


def on_vllm(model: Model) -> Draft:
    draft = _draft(model, (HERE / "vllm.toml").read_text(), list(range(1, MOST_NODES + 1)))
    draft.reasons.append(f"Engine: vLLM, in its own image {draft.document['docker_image']}.")
    if model.shape.quantization == "exl3":
        draft.document["plugin"] = True
        draft.add_args("--load-format", "sparkgap", "--dtype", "bfloat16")
        draft.reasons.append("It is an EXL3 pack, so sparkgap's plugin loads it.")
    if model.task == "chat":
        _add_parsers(draft, model)
        _guard_control_tokens(draft, model)
    else:
        _add_pooling(draft, model)
    return draft


def on_processor(model: Model, dtype: str) -> Draft:
    """The starter's engine, or Infinity with the starter's settings."""
    draft = _draft(model, starter := (CATALOG / f"{loading.DEFAULT}.toml").read_text(), [1])
    document, engine = draft.document, "`transformers serve`"
    del document["repairs"]
    if model.task != "chat":
        if model.generates and model.task == "ranking":
            cause = f"{model.source} is a language model that ranks, which sparkgap serves only on a GPU."
            raise SparkgapError(cause, fix="name a cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2.")
        tables = tomlkit.dumps({name: tomlkit.parse(starter)[name] for name in ("env", "settings")})
        draft = _draft(model, f"{(HERE / 'infinity.toml').read_text()}\n{tables}", [1])
        document, engine = draft.document, f"Infinity, for {model.task}"
        document["settings"]["served_name"] = model.name
        document["settings"]["trust_remote_code"]["args_if_off"] = ["--no-trust-remote-code"]  # It would by default.
    elif model.shape.sees_images:
        document["requirements"].append("pillow")  # Not torchvision, which fails beside another build of torch.
        del document["known_limits"]["images"]
    document["settings"]["dtype"]["default"] = dtype
    draft.reasons.append(f"Engine: {engine}, in {dtype}, since this machine has no GPU.")
    if model.task == "chat":
        _guard_control_tokens(draft, model)
        if not model.template:
            _note_no_template(draft)
    return draft


def _guard_control_tokens(draft: Draft, model: Model) -> None:
    """The repair reads the tokens from tokenizer.json, and would fail the start of a model that has none."""
    if any(file.name == "tokenizer.json" for file in model.checkpoint.files):
        draft.document["repairs"] = ["control_tokens"]


def _note_no_template(draft: Draft) -> None:
    draft.reasons.append("It has no chat template, so it answers only /v1/completions.")
    draft.document.setdefault("known_limits", {})["answers"] = "the model has no chat template"


def _draft(model: Model, text: str, nodes: list[int]) -> Draft:
    """Puts the model into a recipe. The model may be anyone's, so its own code runs only if the user says so."""
    document: Any = tomlkit.parse(re.sub(rf'^ *"{TRUST}",\n', "", text, flags=re.MULTILINE))
    own = {"model": model.checkpoint.model, "model_revision": model.checkpoint.revision}
    for key in (*OF_ITS_OWN_MODEL, *own):
        if own.get(key):
            document[key] = own[key]
        else:
            document.pop(key, None)
    document["settings"].pop("served_name", None)
    # An engine for processors sets no cache aside, so it has no flag for this.
    planned = {"default": 0, "min": 0, "help": "Tokens that the memory is planned for"}
    context = document["settings"].setdefault("context", planned)
    if most := max(model.context, model.shape.context):
        document["settings"]["context"].update(max=most, default=min(context["default"], most))
    about = "Run the Python code that comes with the model, as you"
    document["settings"]["trust_remote_code"] = {"default": False, "help": about, "args": [TRUST]}
    note = "Its own Python code is not run. If the engine needs that, read it, and --set trust_remote_code=on."
    return Draft(document, nodes, [note] * model.brings_code)


def _from_catalog(model: Model, entry: CatalogEntry) -> Draft:
    text = (CATALOG / f"{entry.recipe}.toml").read_text()
    has_tables = any(ENGRAM_TABLE in group.name for group in model.contents.groups)
    if own_tables := has_tables and "[inputs.engram]" in text:
        text = text.replace("{engram}", "{model}").replace(' = "engram"', ' = "model"')
    draft = _draft(model, text, entry.nodes)
    document, draft.in_catalog = draft.document, True
    draft.reasons.append(f"Engine, image and parsers: those of the catalog's {entry.recipe}, which is of its kind.")
    if own_tables:
        del document["inputs"]["engram"]
    elif "engram" in document.get("inputs", {}):
        _choose_engram(draft, model)
    if not (model.shape.draft_block and "mtp" in model.contents.parts):
        drafts = document["settings"]["drafts"]
        drafts["default"] = drafts.get("min", 0)
        draft.reasons.append("It has no DSpark layers, so nothing is drafted.")
    return draft


def _choose_engram(draft: Draft, model: Model) -> None:
    releases = knowledge().engram
    # A pack's card may name another pack, whose name lacks the date. So either name may give the later release.
    names = f"{model.base_model} {model.name}"
    named = next((each for each in releases if re.search(each.sign, names, re.IGNORECASE)), None)
    sure = named and (model.checkpoint.on_hub or model.base_model)
    release = named or releases[0]
    draft.document["inputs"]["engram"].update(hub=release.hub, revision=release.revision)
    draft.reasons.append(f"Engram's tables: from {release.hub}, {'by its name or card' if sure else 'as a guess'}.")
    if not sure:
        draft.warnings.append(
            Finding(
                id=ENGRAM_RELEASE,
                severity="warning",
                message=f"Nothing says which release this pack was made from, so it gets the tables of {release.hub}.",
                evidence="With another release's tables it would start, and answer worse.",
                fix=f"say so in {model.source}/README.md, with the line `base_model: {release.hub}` or the right one.",
            )
        )


def _add_parsers(draft: Draft, model: Model) -> None:
    flags = dict(families().get(model.shape.model_type, Family()).parsers.get("vllm", {}))
    if not (flags or model.template):
        _note_no_template(draft)
        return
    features, said = [], []
    for flag, entries, feature in (
        ("--tool-call-parser", knowledge().tools, "tools"),
        ("--reasoning-parser", knowledge().thinking, "thinking"),
    ):
        if flag not in flags and (entry := first_match(entries, model)):
            flags[flag] = entry.parser
        features += [feature] * (flag in flags)
        said.append(f"{flags.get(flag, 'none')} for {feature}")
    for flag, value in flags.items():
        draft.add_args(flag, value, *["--enable-auto-tool-choice"] * (flag == "--tool-call-parser"))
    draft.add_args("--enable-prompt-tokens-details")
    draft.document["features"] = features + ["images"] * model.shape.sees_images
    draft.reasons.append(f"Parsers, by its family and chat template: {', and '.join(said)}.")


def _add_pooling(draft: Draft, model: Model) -> None:
    draft.add_args("--runner", "pooling")
    if model.task == "embedding":
        draft.add_args("--convert", "embed")
    elif model.generates:
        if not (TEMPLATE in model.texts and (ranker := first_match(knowledge().rankers, model))):
            cause = f"{model.source} is a language model that ranks, and its files do not say by what prompt and words."
            raise SparkgapError(cause, fix=OWN_RECIPE)
        draft.add_args("--hf-overrides", json.dumps(ranker.overrides))
        draft.add_args("--chat-template", f"{{model}}/{TEMPLATE}")
    route = "/v1/embeddings" if model.task == "embedding" else "/v1/rerank"
    draft.reasons.append(f"It is a model for {model.task}, and answers {route}.")
