"""A rank's log: bounded in size, and addressed by offsets that survive rotation, so the head can mirror it."""

from pathlib import Path

SEGMENT_BYTES = 16 * 2**20
SEGMENTS = 4


class Log:
    """A folder of segments, each named for the offset of its first byte. The first one, the boot, always stays."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _segments(self) -> list[tuple[int, int, Path]]:
        found = []
        for path in sorted(self.folder.glob("[0-9]" * 15 + ".log")):
            try:
                found.append((int(path.stem), int(path.stem) + path.stat().st_size, path))
            except FileNotFoundError:
                continue  # rotated away just now
        return found

    def end(self) -> int:
        return max((end for _, end, _ in self._segments()), default=0)

    def append(self, data: bytes, offset: int | None = None) -> None:
        segments = self._segments()
        start, end, path = segments[-1] if segments else (0, 0, None)
        offset = end if offset is None else offset
        if path is None or offset != end or end - start >= SEGMENT_BYTES:
            self.folder.mkdir(parents=True, exist_ok=True)
            path = self.folder / f"{offset:015}.log"
            for _, _, old in segments[1 : -(SEGMENTS - 2)]:
                old.unlink()
        with path.open("ab") as file:
            file.write(data)

    def read(self, offset: int, limit: int = 2**20) -> tuple[int, bytes]:
        """Returns an offset and whole lines from there. It is `offset`, or later if that part was rotated away."""
        for start, end, path in self._segments():
            if offset < end:
                offset = max(offset, start)
                with path.open("rb") as file:
                    file.seek(offset - start)
                    data = file.read(limit)
                return offset, data[: data.rfind(b"\n") + 1]
        return offset, b""
