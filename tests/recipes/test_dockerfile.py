"""Which changes to a build context name another image."""

import hashlib
from pathlib import Path

import pytest

from sparkgap.config.dockerfile import image_name

FILES = ["a.py", "my file", "notes.txt", "patches/one.diff", "patches/deep/two.py", "patches/.git/HEAD"]
PATCHES = FILES[3:]


@pytest.mark.parametrize(
    ("lines", "ignore", "counted"),
    [
        ("COPY a.py /opt/", "", ["a.py"]),
        ("copy --chown=1 *.py \\\r\n # why\r\n  ./patches/ /opt/", "", ["a.py", *PATCHES]),
        ('ADD ["my file", "/opt/"]', "", ["my file"]),
        ("COPY patches/${NAME}.diff /", "", PATCHES),
        ("RUN --mount=type=bind,src=patches/deep,target=/p patch a.py", "", ["patches/deep/two.py"]),
        ("RUN --mount=target=/all make", "", FILES),
        ("COPY . .", "*.py\n**/.git\n# a comment\nm*\n*.txt\n!notes.txt", ["notes.txt", *PATCHES[:2]]),
        ("COPY . .", "*\n!patches/deep", ["patches/deep/two.py"]),
        ("COPY --from=build a.py /\n# COPY a.py /\nRUN --mount=type=cache,target=/c cat a.py", "", []),
    ],
)
def test_an_image_is_built_again_for_just_the_files_that_go_into_it(write, lines, ignore, counted):
    dockerfile = Path(write(f"FROM base\n{lines}\n", "context/Dockerfile"))
    write(ignore, "context/.dockerignore")
    paths = {name: Path(write("old", f"context/{name}")) for name in FILES}
    first, noticed = image_name(dockerfile), []
    for name, path in paths.items():
        path.write_text("new")
        noticed += [name] * (image_name(dockerfile) != first)
        path.write_text("old")
    assert (noticed, image_name(dockerfile)) == (counted, first)


def test_a_dockerfile_that_copies_nothing_keeps_the_name_that_the_last_release_gave(write):
    path = write("FROM base\nRUN true\n", "Dockerfile")
    assert image_name(Path(path)).endswith(hashlib.sha256(f"{path}FROM base\nRUN true\n".encode()).hexdigest()[:12])
