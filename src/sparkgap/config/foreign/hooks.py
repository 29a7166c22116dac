"""A recipe's `pre_exec` and `mods` as they are written, in the order in which sparkrun runs them."""

import posixpath
import re
import shlex
from typing import Any

from sparkgap.config.foreign.document import Document, Hook
from sparkgap.config.foreign.template import CACHE, Template, finish
from sparkgap.config.foreign.yamlfile import YamlFile
from sparkgap.recipes.mod import MODS_FOLDER, Mod

# What sparkrun tells a hook of its node. The planner fills the placeholders in capitals.
NODE_VARIABLES = {
    "NODE_IP": "{address}",
    "SPARKRUN_NODE_HOST": "{address}",
    "SPARKRUN_NODE_RANK": "{rank}",
    "SPARKRUN_NODE_ROLE": "{ROLE}",
    "SPARKRUN_IS_HEAD": "{IS_HEAD}",
    "SPARKRUN_HEAD_HOST": "{head}",
    "SPARKRUN_NUM_NODES": "{nodes}",
    "SPARKRUN_PORT": "{engine_port}",
    "SPARKRUN_MODEL_PATH": "{model}",
    "SPARKRUN_MODEL_REVISION": "{REVISION}",
    "SPARKRUN_RUNTIME_CACHE_DIR": f"{CACHE}/runtime",
}


def written_mods(file: YamlFile, document: Document, template: Template, engine: str) -> list[Mod]:
    about = {"HOOK": "pre_exec", "CLUSTER_ID": "sparkgap", "RUNTIME_CACHE_ENABLED": "1", "MODEL": document.model}
    about |= {"RECIPE_NAME": file.path.stem, "RUNTIME": "vllm-distributed" if engine == "vllm" else engine}
    env = NODE_VARIABLES | {f"SPARKRUN_{name}": finish(value) for name, value in about.items()}
    found = [_of_hook(file, template, index, hook) for index, hook in enumerate(document.pre_exec)]
    found += [_of_mod(file, index, name) for index, name in enumerate(document.mods)]
    return [mod.model_copy(update={"env": env}) for mod in found]


def _of_mod(file: YamlFile, index: int, written: Any) -> Mod:
    name = _base_name(written).removesuffix(".zip") if isinstance(written, str) else ""
    if not re.fullmatch(r"\w[\w.+@ -]{0,200}", name):
        raise file.error(["mods", index], "this does not name a mod.", "write its folder, such as `mods/fix-template`.")
    dest = f"{MODS_FOLDER}/{name}"
    command = f"export WORKSPACE_DIR=$PWD && cd {shlex.quote(dest)} && ./run.sh"
    return Mod(name=name, source=written.strip(), dest=dest, command=command)


def _of_hook(file: YamlFile, template: Template, index: int, hook: Hook) -> Mod:
    name, keys = f"pre_exec {index + 1}", ("pre_exec", index)
    if hook.model_extra or bool(hook.command.strip()) == bool(hook.source):
        elsewhere = "source_host" in (hook.model_extra or {})
        cause = "sparkgap copies only from the head." if elsewhere else "this entry of `pre_exec` is not understood."
        raise file.error(keys, cause, "write a command (in quotes, if it has `: `), or `copy` and `dest`.")
    if not hook.source:
        command = re.sub(r"\\[ \t]+\n", "\\\\\n", template.hook(hook.command, keys))
        return Mod(name=name, command=finish(command), timeout_s=hook.timeout)
    source, dest = (template.settled(template.hook(text, keys)).strip() for text in (hook.source, hook.dest))
    dest = finish(posixpath.normpath(dest)) if dest else f"{MODS_FOLDER}/{_base_name(source)}"
    if not dest.startswith("/") or "{" in dest:
        raise file.error(keys, "`dest` is not a plain absolute folder.", f"write it out, such as {MODS_FOLDER}/files.")
    return Mod(name=name, source=source, dest=dest)


def _base_name(path: str) -> str:
    return posixpath.basename(path.strip().rstrip("/"))
