"""Request bodies in fixed memory: what does not fit waits in a nameless file, and large ones are parsed in turn."""

import asyncio
import contextlib
import ctypes
import re
import tempfile
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator

from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic_core import from_json, to_json

from sparkgap.gateway.apis.base import ApiError, Json, encode, parse
from sparkgap.node.disk import own_folder

MIB = 2**20
BODY_LIMIT = 128 * MIB  # packed and unpacked
LARGE = MIB
PIECE = 64 * 2**10  # A body of one piece is always kept in memory.
IN_MEMORY, IN_MEMORY_EACH = 24 * MIB, 8 * MIB
IN_ALL, FOR_A_CALLER = 4096 * MIB, 3072 * MIB
# A parsed value takes up to 200 bytes, however short its text. This many hold a million token ids.
MOST_VALUES = 1_200_000
# Python keeps a text that has one emoji at four bytes a character. This holds the longest context several times.
MOST_WIDE = 32 * MIB
EMOJI_LEADS = bytes(range(0xF0, 0xF5))  # in UTF-8, of any character past U+FFFF
EMOJI_ESCAPE = re.compile(rb"\\u[dD][89abAB]")
SILENT_S, SEND_S = 30, 600
LIBC, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = ctypes.CDLL(None), -1, -3
BADLY_ENCODED = "The request's body is not encoded as its headers say."


class Bodies:
    """The room that all bodies share."""

    def __init__(self) -> None:
        # Left to itself, malloc keeps freed blocks of up to 32 MiB, which would add up with the next body's.
        LIBC.mallopt(M_MMAP_THRESHOLD, IN_MEMORY_EACH // 2)
        LIBC.mallopt(M_TRIM_THRESHOLD, IN_MEMORY_EACH)
        self.folder = str(own_folder("state"))
        self.in_memory = 0
        self.by_caller: Counter[str | None] = Counter()
        self.large_turn = asyncio.Lock()  # held while a large body is unpacked or exists in parsed form

    async def receive(self, request: web.Request, caller: str | None) -> "Body":
        """Reads a request's body as it is sent. The caller closes it."""
        if _coding(request) not in ("identity", "gzip", "deflate"):
            raise ApiError(415, "unsupported_encoding", "Send the body uncompressed, or with gzip or deflate.")
        _require_size(request.content_length or 0)
        try:
            async with asyncio.timeout(SEND_S):
                return await self._collect(_pieces(request), caller)
        except TimeoutError as error:
            message = f"The request's body stopped for {SILENT_S} s, or took more than {SEND_S} s in all."
            raise ApiError(408, "request_timeout", message) from error
        except (web.RequestPayloadError, HttpProcessingError) as error:
            raise ApiError(400, "invalid_body", BADLY_ENCODED) from error

    async def unpack(self, request: web.Request, sent: "Body", caller: str | None) -> "Body":
        """Returns `sent` if it is not packed. Else it closes that, and returns a new body."""
        if _coding(request) == "identity":
            return sent
        try:
            with contextlib.closing(sent):
                async with self.large_turn:
                    return await self._collect(_unpacked(sent), caller)
        except zlib.error as error:
            raise ApiError(400, "invalid_body", BADLY_ENCODED) from error

    async def _collect(self, pieces: AsyncIterator[bytes], caller: str | None) -> "Body":
        with contextlib.ExitStack() as on_failure:
            body = on_failure.enter_context(contextlib.closing(Body(self, caller)))
            async for piece in pieces:
                _require_size(body.size + len(piece))
                body.append(piece)
            on_failure.pop_all()
        return body


class Body:
    def __init__(self, room: Bodies, caller: str | None) -> None:
        self.size = 0
        self.wide_bytes = 0  # of its texts that have an emoji; known once a large body is parsed
        self._room, self._caller = room, caller
        self._file = tempfile.SpooledTemporaryFile(dir=room.folder)  # noqa: SIM115
        self._in_memory = True

    def append(self, data: bytes) -> None:
        room, size = self._room, self.size + len(data)
        if size > PIECE and (room.by_caller.total() > IN_ALL or room.by_caller[self._caller] > FOR_A_CALLER):
            raise ApiError(503, "too_many_requests", "Too many large requests are open. Send this one again later.")
        try:
            if self._in_memory and size > PIECE and (size > IN_MEMORY_EACH or room.in_memory + len(data) > IN_MEMORY):
                self._file.rollover()
                self._in_memory, room.in_memory = False, room.in_memory - self.size
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            message = f"The server has no room for a request this large now: {error.strerror}."
            raise ApiError(503, "no_room", message) from error
        self._count(len(data))

    def _count(self, change: int) -> None:
        self.size += change
        self._room.by_caller[self._caller] += change
        self._room.in_memory += change if self._in_memory else 0

    def read(self, start: int = 0, size: int = -1) -> bytes:
        self._file.seek(start)
        return self._file.read(size)

    async def pieces(self) -> AsyncIterator[bytes]:
        for start in range(0, self.size, PIECE):
            yield self.read(start, PIECE)

    def parse(self) -> Json:
        """The JSON object that it holds; empty if it holds anything else."""
        if self.size > MOST_VALUES:
            values, self.wide_bytes = self._weigh()
            if values > MOST_VALUES:
                raise ApiError(413, "request_too_large", f"The request holds more than {MOST_VALUES:,} JSON values.")
            self.require_wide_bytes(MOST_WIDE)
        content = self.read()
        # One emoji makes the standard library copy the whole text at four bytes a character. But only it takes half a
        # surrogate pair, which clients send when they cut a text.
        try:
            return value if isinstance(value := from_json(content, cache_strings="keys"), dict) else {}
        except ValueError:
            return parse(content)

    def require_wide_bytes(self, most: int) -> None:
        if self.wide_bytes > most:
            message = f"The request holds more than {most // MIB} MiB of texts with emoji. Send less at once."
            raise ApiError(413, "request_too_large", message)

    def _weigh(self) -> tuple[int, int]:
        """About how many JSON values it holds, and how many bytes are in strings that have an emoji."""
        values = wide = open_bytes = 0
        in_string, is_wide, escape = False, False, b""
        for start in range(0, self.size, PIECE):
            text = (escape + self.read(start, PIECE)).replace(b"\\\\", b"__").replace(b'\\"', b"__")
            # An escape that the piece's end may have cut goes with the next piece.
            cut = at if (at := text.rfind(b"\\", -3)) >= 0 else len(text)
            text, escape = text[:cut], text[cut:]
            parts = text.split(b'"')
            values += sum(map(b"".join(parts[in_string::2]).count, (b",", b"[", b"{")))
            # Without an emoji, only the strings that cross the piece's ends matter.
            for number in range(len(parts)) if _has_emoji(text) else sorted({0, len(parts) - 1}):
                if number:
                    wide, open_bytes, is_wide = wide + open_bytes * is_wide, 0, False
                open_bytes, is_wide = open_bytes + len(parts[number]), is_wide or _has_emoji(parts[number])
            in_string ^= len(parts) % 2 == 0
        return values, wide + open_bytes * is_wide

    def close(self) -> None:
        self._count(-(size := self.size))
        with contextlib.suppress(OSError):  # On a full disk it tries again to write what it could not.
            self._file.close()
        if size > IN_MEMORY_EACH:
            LIBC.malloc_trim(0)


def serialize(body: Json) -> bytes:
    """The reverse of `Body.parse`."""
    try:
        return to_json(body)
    except (ValueError, RuntimeError):
        return encode(body)


def _has_emoji(text: bytes) -> bool:
    return any(lead in text for lead in EMOJI_LEADS) or (b"\\" in text and bool(EMOJI_ESCAPE.search(text)))


def _coding(request: web.Request) -> str:
    return request.headers.get("Content-Encoding", "identity").lower()


def _require_size(size: int) -> None:
    if size > BODY_LIMIT:
        raise ApiError(413, "request_too_large", f"The request is larger than {BODY_LIMIT // MIB} MiB.")


async def _pieces(request: web.Request) -> AsyncIterator[bytes]:
    while not request.content.at_eof():
        async with asyncio.timeout(SILENT_S):
            piece = await request.content.readany()
        yield piece


async def _unpacked(packed: Body) -> AsyncIterator[bytes]:
    for piece in _inflate(packed):
        yield piece
        await asyncio.sleep(0)  # Other requests go on meanwhile.


def _inflate(packed: Body) -> Iterator[bytes]:
    either_header = zlib.MAX_WBITS | 32
    stream = zlib.decompressobj(either_header)
    for start in range(0, packed.size, PIECE):
        data = packed.read(start, PIECE)
        while data:
            stream = zlib.decompressobj(either_header) if stream.eof else stream  # gzip files can be joined
            yield stream.decompress(data, MIB)
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
    if packed.size and not stream.eof:
        raise zlib.error("cut short")
