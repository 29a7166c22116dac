"""Gives a container its variables through a file, so that they stay out of the process list."""

import contextlib
import tempfile
from collections.abc import Iterator


def fits_env_file(value: str) -> bool:
    return "\n" not in value and "\r" not in value and len(value) < 16_000


def env_file_text(env: dict[str, str]) -> str:
    return "".join(f"{name}={value}\n" for name, value in env.items() if fits_env_file(value))


@contextlib.contextmanager
def env_options(env: dict[str, str]) -> Iterator[list[str]]:
    """Yields the options that give a container these variables. A value that a file can hold stays out of argv."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(env_file_text(env))
        file.flush()
        long = [f"--env={name}={value}" for name, value in env.items() if not fits_env_file(value)]
        yield ["--env-file", file.name, *long]
