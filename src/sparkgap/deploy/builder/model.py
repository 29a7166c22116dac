"""What a model's own files say of it. Only small files and headers are read, so nothing is downloaded."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from sparkgap.checkpoint import hub
from sparkgap.checkpoint.contents import CONFIG, Contents, Group
from sparkgap.checkpoint.files import Checkpoint, from_folder
from sparkgap.checkpoint.reading import read_contents, read_texts
from sparkgap.checkpoint.shape import Shape
from sparkgap.core.errors import Gated, HubUnreachable, SparkgapError
from sparkgap.deploy.assess import Purpose

Task = Literal["chat", "embedding", "ranking"]

TEMPLATE, CARD, MODULES = "chat_template.jinja", "README.md", "modules.json"
# Where older checkpoints keep the chat template.
HOLDERS = ("chat_template.json", "tokenizer_config.json")
LISTING_LIMIT_S = 30
OWN_RECIPE = "write a recipe for it, as docs/recipes.md describes."


@dataclass(frozen=True)
class Model:
    source: str  # as the user names it: ORG/MODEL, perhaps with @REVISION, or an absolute folder
    checkpoint: Checkpoint
    contents: Contents
    texts: Mapping[str, str] = field(default_factory=dict)  # its small files, by name

    @cached_property
    def shape(self) -> Shape:
        return Shape(self.contents.config)

    @property
    def name(self) -> str:
        return self.checkpoint.model if self.checkpoint.on_hub else Path(self.source).name

    @property
    def architecture(self) -> str:
        named = self.contents.config.get("architectures")
        return str(named[0])[:200] if named and isinstance(named, list) else ""

    @cached_property
    def template(self) -> str:
        """The chat template. If the model has several by name, all of them."""
        found = self.texts.get(TEMPLATE) or next(filter(None, (self._field(n, "chat_template") for n in HOLDERS)), "")
        if isinstance(found, list):
            return "\n".join(str(each.get("template")) for each in found if isinstance(each, dict))
        return str(found)

    @property
    def brings_code(self) -> bool:
        return "auto_map" in self.contents.config or bool(self._field("tokenizer_config.json", "auto_map"))

    @property
    def base_model(self) -> str:
        """What the model's card says that it was made from."""
        found = re.search(r"^base_model:[\s'\"\[-]*([\w./-]+)", self.texts.get(CARD, ""), re.MULTILINE)
        return found[1] if found else ""

    @property
    def context(self) -> int:
        """The context that the configuration states, which every engine accepts. 0 if it states none."""
        keys = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
        return min(filter(None, map(self.shape.number, keys)), default=0)

    @property
    def generates(self) -> bool:
        by_name = self.architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
        return by_name or not self.architecture or bool(self.template and self.brings_code)

    @cached_property
    def task(self) -> Task:
        """What the model is for. Raises if it is none of these."""
        config, modules = self.contents.config, self.texts.get(MODULES, "")
        labels = config.get("id2label")
        if self.architecture.endswith("ForSequenceClassification"):
            if (len(labels) if isinstance(labels, dict) else config.get("num_labels")) == 1:
                return "ranking"
        elif "LogitScore" in modules or (self.generates and "rerank" in self.name.lower()):
            return "ranking"
        elif "Pooling" in modules:
            return "embedding"
        elif self.generates and not config.get("is_encoder_decoder"):
            return "chat"
        elif self.architecture.endswith("Model") and "vocab_size" in config and not config.get("is_encoder_decoder"):
            return "embedding"
        cause = f"{self.source} is a {self.architecture}, which is no chat, embedding or ranking model."
        raise SparkgapError(cause, fix=OWN_RECIPE)

    def _field(self, file: str, key: str) -> Any:
        try:
            return json.loads(self.texts.get(file, "{}").removeprefix("\ufeff")).get(key)
        except (ValueError, RecursionError, AttributeError) as error:
            cause = f"{self.source}: {file} is not a JSON object."
            raise SparkgapError(cause, fix="download or copy that file again.") from error


async def read_model(source: str, purpose: Purpose) -> Model:
    """Reads a hub model or a folder. One that was launched can be read again with no network."""
    checkpoint = await _list_files(source, remember=purpose == "launch")
    if CONFIG not in (names := [file.name for file in checkpoint.files]):
        fix = "name the folder that holds config.json and the weights; in the hub's cache that is snapshots/COMMIT."
        if checkpoint.on_hub:
            fix = f"name a model in the format of Transformers, or {OWN_RECIPE}"
        if any(name.endswith(".gguf") for name in names):
            fix = f"GGUF needs llama.cpp, so name the model's safetensors release, or {OWN_RECIPE}"
        raise SparkgapError(f"{source} has no {CONFIG}.", fix=fix)
    try:
        contents = await read_contents(checkpoint, dry=False, keep=purpose != "dry run")
        texts = await read_texts(checkpoint, [TEMPLATE, *HOLDERS, MODULES, CARD])
    except Gated:
        raise
    except SparkgapError as error:
        raise SparkgapError(f"The headers of {source} cannot be read: {error.cause}", fix="try again.") from error
    for fault in contents.faults[:1]:
        raise SparkgapError(f"{source}: {fault.message}", fix=fault.fix)
    return Model(source, checkpoint, contents if contents.complete else _by_size(checkpoint, contents), texts)


async def _list_files(source: str, remember: bool) -> Checkpoint:
    if source.startswith("/"):
        return from_folder(source, [])
    model, _, revision = source.partition("@")
    try:
        return await hub.resolve(model, revision or "main", [], remember=remember, limit_s=LISTING_LIMIT_S)
    except SparkgapError as error:
        if not isinstance(error, Gated) and Path(model).parent.is_dir():
            error.detail = f"{error.detail}\nThere is no file or folder {model} here, either.".strip()
        if not isinstance(error, Gated | HubUnreachable):
            error.fix = "correct its name or revision, or run `hf auth login` if it is private."
        raise


def _by_size(checkpoint: Checkpoint, contents: Contents) -> Contents:
    """PyTorch's own files have no header to read, so their bytes stand for one matrix."""
    if not (size := sum(file.size for file in checkpoint.files if re.fullmatch(r"pytorch_model.*\.bin", file.name))):
        raise SparkgapError(f"{checkpoint.model} has no weights beside its {CONFIG}.", fix="name a complete model.")
    dtype, width = ("F32", 4) if "float32" in map(contents.config.get, ("dtype", "torch_dtype")) else ("BF16", 2)
    return replace(contents, groups=[Group("weights", dtype, (1, size // width), 1)], complete=True)
