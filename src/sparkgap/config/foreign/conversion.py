"""A foreign recipe's server and keys, as the keys of a sparkgap recipe."""

import math
import re
from typing import Any

from sparkgap.config.foreign import container, models
from sparkgap.config.foreign.document import Document
from sparkgap.config.foreign.script import NEEDS_SHELL
from sparkgap.config.foreign.server import Server
from sparkgap.config.foreign.template import Template, finish
from sparkgap.config.foreign.unsupported import UnsupportedFeatures
from sparkgap.config.foreign.yamlfile import YamlFile
from sparkgap.engines.base import flag_values
from sparkgap.engines.sglang import PIPELINE_FLAGS, TENSOR_FLAGS
from sparkgap.recipes.common import CommonSettings
from sparkgap.recipes.mod import Mod

# What each launcher gives every container, and its recipes count on. sparkrun's are those of its release 0.4.2.
EUGR_ENV = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "NCCL_IGNORE_CPU_AFFINITY": "1"}
SPARKRUN_ENV = {
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "NCCL_CUMEM_ENABLE": "0",
    "CUTE_DSL_ARCH": "sm_121a",
}
PLACEMENT_FLAGS = (
    *("--host", "--port", "--nnodes", "--node-rank"),
    *("--master-addr", "--master-port", "--dist-init-addr", "--nccl-init-addr"),
)
HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


class Conversion:
    def __init__(
        self, file: YamlFile, document: Document, template: Template, unsupported: UnsupportedFeatures
    ) -> None:
        self._file, self._document, self._template, self._unsupported = file, document, template, unsupported

    def keys(self, server: Server, mods: list[Mod]) -> dict[str, Any]:
        document, template = self._document, self._template
        model, revision = models.take_served(self._file, server, document, template)
        sizes = self._take_sizes(server)
        self._take_placement(server)
        env = self._launchers_env(server, model, math.prod(sizes.values())) | self._environment(server)
        settings = self._take_secrets(server, env) | self._start_timeout()
        self._name_what_needs_a_shell(server, env)
        if not flag_values(server.args, "--served-model-name"):
            settings |= self._served_name()
        others = models.OtherModels(document, model)
        args = [finish(word) for word in others.in_args(server.args)]
        env = {name: finish(others.in_text(value)) for name, value in env.items()}
        of_mods = [text for mod in mods for text in (mod.command, *mod.env.values())]
        return {
            "engine": server.engine,
            "model": model,
            "model_revision": revision,
            "inputs": others.inputs,
            "docker_image": container.image(document, server.engine, self._unsupported),
            **container.options(document, self._value_of(server, "--load-format"), self._unsupported),
            **sizes,
            "entrypoint": server.entrypoint,
            "args": args,
            "env": env,
            "settings": template.settings([*args, *env.values(), *of_mods]) | settings,
        }

    def _served_name(self) -> dict[str, Any]:
        document, template = self._document, self._template
        if document.defaults.get("served_model_name"):
            return {"served_name": template.settled(template.value("served_model_name", ["defaults"]))}
        placed = document.cluster_config.resolved_model_path and not document.model.startswith("/")
        return {"served_name": document.model} if placed else {}

    def _value_of(self, server: Server, flag: str) -> str:
        return self._template.settled("".join(flag_values(server.args, flag)[-1:]))

    def _take_sizes(self, server: Server) -> dict[str, int]:
        document = self._document
        tensor = self._size("tensor_parallel", server.take("-tp", *TENSOR_FLAGS))
        pipeline = self._size("pipeline_parallel", server.take("-pp", *PIPELINE_FLAGS)) or 1
        # SGLang's flag of that name can also divide attention among the same ranks, so there it is left in place.
        replicas = server.take("-dp", "--data-parallel-size") if server.engine == "vllm" else ""
        if self._size("data_parallel", replicas) > 1:
            message = "the recipe runs several replicas (data parallelism), and sparkgap runs one."
            self._unsupported.add("replicas", "error", ["args"], message, "for one replica, add --set waive=replicas.")
        least = max(document.min_nodes, 2 if document.cluster_only else 1)
        tensor = 1 if document.solo else tensor or math.ceil(least / pipeline)
        if not least <= tensor * pipeline <= (1 if document.solo else document.max_nodes or math.inf):
            message = f"the command takes {tensor * pipeline} node(s), which is outside the recipe's own bounds."
            self._unsupported.add("node-count", "warning", ["args"], message, "check `tensor_parallel` in `defaults`.")
        return {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}

    def _size(self, name: str, in_command: str) -> int:
        """0 if the recipe does not say. The command goes first, since it is what the engine would see."""
        in_defaults = self._template.value(name, []) if self._document.defaults.get(name) is not None else ""
        text = self._template.settled(in_command or in_defaults).strip()
        if text and not (re.fullmatch(r"[0-9]{1,2}", text) and int(text)):
            keys = ["defaults", name] if in_defaults else ["args"]
            raise self._file.error(keys, f"`{name}` cannot be {text[:80]!r}.", "it must be a number from 1 to 99.")
        return int(text or 0)

    def _take_placement(self, server: Server) -> None:
        server.take(*PLACEMENT_FLAGS)
        server.args = [word for word in server.args if word != "--headless"]
        backend = self._template.settled(server.take("--distributed-executor-backend"))
        # eugr's launcher drops that flag too.
        if not self._document.for_eugr and (backend == "ray" or self._document.runtime == "vllm-ray"):
            message = "the recipe asks for Ray, and sparkgap starts the ranks with vLLM's `mp` backend."
            self._unsupported.add("ray", "warning", ["args"], message, "use an image whose vLLM has --nnodes.")

    def _launchers_env(self, server: Server, model: str, nodes: int) -> dict[str, str]:
        env = dict(EUGR_ENV if self._document.for_eugr else SPARKRUN_ENV)
        if server.engine == "sglang" and nodes > 1 and not self._document.for_eugr:
            env["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"  # SGLang spells it so.
        if server.engine == "sglang" and re.search(r"deepseek.?v4\.?1", f"{model} {self._document.model}".lower()):
            del env["PYTORCH_CUDA_ALLOC_CONF"]  # With it, this model has answered NaN.
        return env

    def _environment(self, server: Server) -> dict[str, str]:
        env = {}
        for name, value in self._document.env.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise self._file.error(["env", name], "that cannot name a variable.", "write it as `NAME: value`.")
            if value is not None:
                env[name] = self._template.variable(name, value)
            if name not in HUB_TOKENS and re.search(r"\$[A-Za-z_{]", env.get(name, "")):
                message = f"`{name}` keeps its $ as text: nothing of this machine's environment is filled in."
                self._unsupported.add("variable", "warning", ["env", name], message, "write the value out.")
        return env | server.env

    def _take_secrets(self, server: Server, env: dict[str, str]) -> dict[str, Any]:
        """The engine is offline and behind the gateway, so it needs none, and would show them to every user."""
        server.take("--hf-token")
        for name in HUB_TOKENS:
            env.pop(name, None)
        if not any([server.take("--api-key", "--admin-api-key"), env.pop("VLLM_API_KEY", "")]):
            return {}
        message = "the recipe's API key is not used: clients need sparkgap's own."
        self._unsupported.add("api-key", "warning", ["args"], message, "`sparkgap key` prints it.")
        return {"api_key": "on"}

    def _start_timeout(self) -> dict[str, Any]:
        wanted = self._document.readiness.port_timeout_s + self._document.readiness.health_timeout_s
        return {"start_timeout_s": wanted} if wanted > CommonSettings().start_timeout_s else {}

    def _name_what_needs_a_shell(self, server: Server, env: dict[str, str]) -> None:
        if server.beside:
            names = ", ".join(f"`{self._template.settled(word)[:40]}`" for word in server.beside[:10])
            message = f"the command is a script, and sparkgap runs nothing of it but the server: not {names}."
            lost = server.beside[-1].startswith("-")
            fix = (
                "end the line before that flag with a backslash."
                if lost
                else "move them to `pre_exec`, or go without: --set waive=script."
            )
            self._unsupported.add("script", "error", ["command"], message, fix)
        words = [*server.args, *(f"{name}={value}" for name, value in env.items())]
        if unknown := [word for word in words if NEEDS_SHELL in word]:
            names = ", ".join(f"`{self._template.settled(word)[:60]}`" for word in unknown[:10])
            message = f"the command needs a shell, and sparkgap uses none: {names}."
            self._unsupported.add("shell", "error", ["command"], message, "write values out, and drop pipes and `>`.")
