"""What a recipe asks of its own launcher that sparkgap does not do. An error stops a real launch."""

from sparkgap.config.foreign.document import WITHOUT_EFFECT, Document
from sparkgap.config.foreign.template import as_text
from sparkgap.config.foreign.yamlfile import YamlFile
from sparkgap.core.finding import Finding, Severity
from sparkgap.core.text import nearest
from sparkgap.core.tomlfile import KeyPath

HOOKS = {
    "pre_exec": "in each container before the server starts",
    "post_exec": "in the head's container once it serves",
    "post_commands": "in a shell on the head",
}
BAKE_IN = "put the change in an image of your own, with --set dockerfile=FILE"


class UnsupportedFeatures:
    def __init__(self, file: YamlFile) -> None:
        self._file = file
        self.found: list[Finding] = []

    def add(self, id: str, severity: Severity, keys: KeyPath, message: str, fix: str) -> None:
        self.found.append(Finding(id=id, severity=severity, message=f"{self._file.locate(keys)}: {message}", fix=fix))

    def of_keys(self, document: Document) -> None:
        self._mods_and_hooks(document)
        self._placement(document)
        for key in sorted((document.model_extra or {}).keys() - set(WITHOUT_EFFECT)):
            meant = nearest(key, Document.model_fields, 0.75)
            fix = f"did you mean `{meant}`?" if meant else "check that the server does not depend on it."
            self.add("unknown-key", "warning", [key], f"the key `{key[:80]}` has no effect here.", fix)
        for keys in self._file.repeated:
            message = f"`{'.'.join(map(str, keys))[:80]}` is given more than once, and the last one counts."
            self.add("repeated-key", "warning", keys, message, "remove the others.")

    def _mods_and_hooks(self, document: Document) -> None:
        if document.mods:
            names = ", ".join(as_text(mod)[:80] for mod in document.mods[:20])
            message = f"the recipe changes its containers with mods, which sparkgap does not apply: {names}."
            fix = f"{BAKE_IN}, and add --set waive=mod. To launch without the mods, add only --set waive=mod."
            self.add("mod", "error", ["mods"], message, fix)
        for key, where in HOOKS.items():
            if getattr(document, key):
                message = f"`{key}` runs commands {where}, which sparkgap does not do."
                instead = BAKE_IN if key == "pre_exec" else "run them yourself after `sparkgap up`"
                self.add("hook", "error", [key], message, f"{instead}, and add --set waive=hook.")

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
