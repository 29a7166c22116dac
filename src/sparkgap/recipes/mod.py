"""A change that another launcher's recipe makes to its containers before the engine starts."""

from sparkgap.core.value import Value

MODS_FOLDER = "/workspace/mods"
# On an image with mods: the fingerprint of the image that they were applied to.
BASE_LABEL = "sparkgap.base"


class Mod(Value):
    """A mod, or an entry of `pre_exec`: files to copy into the container, and then a command for its bash."""

    name: str
    source: str = ""  # a folder or a zip file on the head
    dest: str = ""
    command: str = ""
    timeout_s: float = 3600  # 0: no limit
    env: dict[str, str] = {}
    # These are known once its files have been read.
    files: str = ""  # their hash
    content: str = ""  # a hash of all that the user agrees to
    at_start: bool = False  # It runs in each rank's container at every start, and not once for the image.

    @property
    def is_script(self) -> bool:
        """Whether it is a mod proper, whose command starts its run.sh."""
        return bool(self.source and self.command)

    @property
    def changes_image(self) -> bool:
        return bool(self.source) or not self.at_start
