"""Names the image that a user's Dockerfile builds, by all that goes into it, so that a change builds it again."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import decode, read_text

MOST_BYTES = 2**20  # of the Dockerfile, and of a copied file that is known by its content and not by its time
MOST_FILES = 100_000
CONTINUATION = re.compile(r"\\[ \t]*\n(?:[ \t]*(?:#.*)?\n)*")
WORD = re.compile(r'"([^"]*)"|([^\s"]+)')


def image_name(dockerfile: Path) -> str:
    """Hashes the Dockerfile's path and text, and the files that it takes from its folder."""
    if not dockerfile.is_file() or dockerfile.stat().st_size > MOST_BYTES:
        flaw = "is larger than 1 MiB" if dockerfile.is_file() else "is no file"
        raise SparkgapError(f"`dockerfile`: {dockerfile} {flaw}.", fix="give the path of the Dockerfile itself.")
    try:
        digest = hashlib.sha256(bytes(dockerfile) + (text := dockerfile.read_bytes()))
        for path in _copied_files(dockerfile, decode(text)):
            digest.update(b"\0%s\0%s" % (bytes(path), _signature(path)))
    except OSError as error:
        raise SparkgapError(f"`dockerfile`: {error.filename}: {error.strerror}.", fix="make it readable.") from error
    return f"localhost/sparkgap-built:{digest.hexdigest()[:12]}"


def _copied_files(dockerfile: Path, text: str) -> list[Path]:
    """Only these count, since the folder may be a home directory, and a new image also redoes the recipe's steps."""
    if not (sources := [path for pattern in _sources(text) for path in _matching(dockerfile.parent, pattern)]):
        return []
    rules, found = _ignore_rules(dockerfile), set()
    for path in (path for source in sources for path in (source, *source.rglob("*"))):
        _, ignored = max(rules.get(each, (-1, False)) for each in (path, *path.parents))
        if not ignored and (path.is_symlink() or path.is_file()):
            found.add(path)
        if len(found) > MOST_FILES:
            cause = f"`dockerfile`: {dockerfile} copies over {MOST_FILES:,} files."
            raise SparkgapError(cause, fix="give it a folder of its own, or a .dockerignore.")
    return sorted(found)


def _sources(text: str) -> Iterator[str]:
    """Yields the patterns that COPY, ADD and bind mounts read from the build context."""
    for line in CONTINUATION.sub("", text.replace("\r\n", "\n")).splitlines():
        verb, *words = [quoted or bare for quoted, bare in WORD.findall(line) if bare not in ("[", ",", "]")] or [""]
        if verb.upper() in ("COPY", "ADD") and not any(word.startswith("--from=") for word in words):
            yield from (word for word in words[:-1] if not word.startswith(("--", "<<")))
        for mount in (word for word in words if verb.upper() == "RUN" and word.startswith("--mount=")):
            options = dict(option.partition("=")[::2] for option in mount.removeprefix("--mount=").split(","))
            if options.get("type", "bind") == "bind" and "from" not in options:
                yield options.get("source") or options.get("src") or "."


def _matching(context: Path, pattern: str) -> list[Path]:
    # A variable may stand for any path, so everything under the folder before it counts.
    known = pattern.partition("$")[0].rpartition("/")[0] if "$" in pattern else pattern
    parts = [part if part == "**" else re.sub(r"\*+", "*", part) for part in os.path.normpath(f"/{known}").split("/")]
    return list(context.glob(inside)) if (inside := "/".join(filter(None, parts))) else [context]


def _ignore_rules(dockerfile: Path) -> dict[Path, tuple[int, bool]]:
    """Returns, for each path that .dockerignore names, the last line that does and whether that leaves it out."""
    files = (Path(f"{dockerfile}.dockerignore"), dockerfile.with_name(".dockerignore"))
    lines = next((read_text(file) for file in files if file.is_file()), "").splitlines()
    return {
        path: (number, not line.startswith("!"))
        for number, line in enumerate(map(str.strip, lines))
        if line.strip("!./") and not line.startswith("#") and "$" not in line
        for path in _matching(dockerfile.parent, line.removeprefix("!"))
    }


def _signature(path: Path) -> bytes:
    link = os.fsencode(path.readlink()) if path.is_symlink() else b""
    if not path.is_file():
        return link
    found = path.stat()
    content = hashlib.sha256(path.read_bytes()).digest() if found.st_size <= MOST_BYTES else b"%d" % found.st_mtime_ns
    return b"%s %o %d %s" % (link, found.st_mode, found.st_size, content)
