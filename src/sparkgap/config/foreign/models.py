"""The models that a command line names. Engines run offline, so sparkgap must know each in order to fetch it."""

import re
from collections.abc import Iterator
from typing import Any

from sparkgap.config.foreign.document import Document
from sparkgap.config.foreign.server import Server
from sparkgap.config.foreign.template import Template, mark
from sparkgap.config.foreign.yamlfile import YamlFile
from sparkgap.recipes.words import HUB_ID

SNAPSHOT = re.compile(r"/[\w./-]{0,200}?/hub/models--([\w.-]+?)--([\w.-]+)/snapshots/(\w+)")
SECOND_MODEL = re.compile(r"--(speculative-config\.model|speculative-draft-model(-path)?|tokenizer(-path)?)")
IN_JSON = re.compile(r'("model"\s*:\s*")([^"]*)')
TOKENIZER_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py"]


def take_served(file: YamlFile, server: Server, document: Document, template: Template) -> tuple[str, str]:
    """The model and its revision, taken off the command line, which may name another than the key `model` does."""
    named = server.args.pop(0) if server.args and not server.args[0].startswith("-") else ""
    named = (server.take("--model", "--model-path") or named).replace(mark("model"), document.model)
    model, revision = template.settled(named or document.model).strip(), template.settled(server.take("--revision"))
    if placed := document.cluster_config.resolved_model_path:
        if model.rstrip("/") not in (document.model.strip(), placed.rstrip("/")):
            cause = f"`cluster_config.resolved_model_path` names one model, and the command another: {model[:100]}."
            raise file.error(["cluster_config"], cause, "write {model} in the command, or remove that key.")
        return placed, ""
    if snapshot := SNAPSHOT.fullmatch(model.rstrip("/")):
        return f"{snapshot[1]}/{snapshot[2]}", snapshot[3]
    pinned = document.model_revision if model == document.model.strip() else ""
    return model, "" if model.startswith("/") else revision or pinned or _pin(document, model)


class OtherModels:
    """Rewrites each mention of a draft model, a tokenizer or a snapshot's path to the folder that sparkgap fills."""

    def __init__(self, document: Document, served: str) -> None:
        self._document, self._served = document, served
        self.inputs: dict[str, dict[str, Any]] = {}

    def in_args(self, args: list[str]) -> list[str]:
        rewritten = []
        for before, word in zip(["", *args], args, strict=False):
            flag, equals, value = word.partition("=") if word.startswith("-") else (before, "", word)
            rewritten.append((flag + equals if word.startswith("-") else "") + self._in_value(flag, value))
        return rewritten

    def in_text(self, text: str) -> str:
        return SNAPSHOT.sub(lambda path: self._folder(f"{path[1]}/{path[2]}", path[3]), text)

    def _in_value(self, flag: str, value: str) -> str:
        flag = flag.replace("_", "-")
        if flag == "--speculative-config":
            revision = found[1] if (found := re.search(r'"revision"\s*:\s*"([\w.-]+)"', value)) else ""
            value = IN_JSON.sub(lambda key: key[1] + self._folder(key[2], revision), value)
        elif SECOND_MODEL.fullmatch(flag):
            value = self._folder(value, "", TOKENIZER_FILES if "tokenizer" in flag else [])
        return self.in_text(value)

    def _folder(self, model: str, revision: str, files: list[str] | None = None) -> str:
        if model == self._served or (
            self._document.cluster_config.resolved_model_path and model == self._document.model
        ):
            return mark("model")
        if "/" not in model or not re.fullmatch(HUB_ID, model, re.ASCII):
            return model
        wanted = {"hub": model, "revision": revision or _pin(self._document, model), "files": files or []}
        name = next((name for name, each in self.inputs.items() if each == wanted), f"model_{len(self.inputs) + 2}")
        self.inputs[name] = wanted
        return mark(name)


def _pin(document: Document, model: str) -> str:
    return next((str(entry.get("revision") or "") for entry in _listed(document) if entry.get("name") == model), "")


def _listed(document: Document) -> Iterator[dict[str, Any]]:
    models = document.distribution_config.get("models")
    entries = models.get("entries") if isinstance(models, dict) else None
    for group in (entries, document.distribution_config.get("additional_models")):
        if isinstance(group, list):
            yield from (entry for entry in group if isinstance(entry, dict))
