"""What a recipe asks of its own launcher that sparkgap does not do. An error stops a real launch."""

from collections.abc import Iterable

from sparkgap.config.foreign.document import WITHOUT_EFFECT, Document
from sparkgap.core.finding import Finding, Severity
from sparkgap.core.text import nearest
from sparkgap.core.tomlfile import KeyPath, TomlFile

HOOKS = {
    "post_exec": "in the head's container once it serves",
    "post_commands": "in a shell on the head",
}
PICKS_WEIGHTS = ("resolved_model_path", "model_path", "model_dir")


class UnsupportedFeatures:
    def __init__(self, file: TomlFile) -> None:
        self._file = file
        self.found: list[Finding] = []

    def add(self, id: str, severity: Severity, keys: KeyPath, message: str, fix: str, evidence: str = "") -> None:
        message = f"{self._file.locate(keys)}: {message}"
        self.found.append(Finding(id=id, severity=severity, message=message, fix=fix, evidence=evidence))

    def of_keys(self, document: Document, repeated: Iterable[KeyPath]) -> None:
        self._hooks(document)
        self._placement(document)
        self._unknown_keys(document)
        for keys in repeated:
            message = f"`{'.'.join(map(str, keys))[:80]}` is given more than once, and the last one counts."
            self.add("repeated-key", "warning", keys, message, "remove the others.")

    def _unknown_keys(self, document: Document) -> None:
        unknown = [[key] for key in sorted((document.model_extra or {}).keys() - set(WITHOUT_EFFECT))]
        for keys in (*unknown, *(["cluster_config", key] for key in document.cluster_config.model_extra or {})):
            message, meant = (
                f"the key `{'.'.join(keys)[:80]}` has no effect here",
                nearest(keys[-1], Document.model_fields, 0.75),
            )
            if nearest(keys[-1], PICKS_WEIGHTS, 0.9):
                fix = "give the folder as `model`, or as `resolved_model_path` under `cluster_config`."
                self.add("unknown-key", "error", keys, f"{message}, so other weights would be served.", fix)
            else:
                fix = f"did you mean `{meant}`?" if meant else "check that the server does not depend on it."
                self.add("unknown-key", "warning", keys, f"{message}.", fix)

    def _hooks(self, document: Document) -> None:
        for key, where in HOOKS.items():
            if getattr(document, key):
                message = f"`{key}` runs commands {where}, which sparkgap does not do."
                fix = "run them yourself after `sparkgap up`, and add --set waive=hook."
                self.add("hook", "error", [key], message, fix)

    def _placement(self, document: Document) -> None:
        if document.executor != "docker":
            message = f"the executor `{document.executor[:80]}` is not used: an imported recipe runs in containers."
            self.add("executor", "error", ["executor"], message, "to run it so, add --set waive=executor.")
        if document.containers:
            message = "`containers` gives nodes different images, and sparkgap runs one image on all."
            self.add("executor", "error", ["containers"], message, "use --set image=NAME and --set waive=executor.")
        if document.executor_config.volumes:
            message = "`volumes` mounts folders of the host, which an imported recipe may not do."
            fix = "write the recipe in TOML with `container_options`, or go without: --set waive=volume."
            self.add("volume", "error", ["executor_config", "volumes"], message, fix)
