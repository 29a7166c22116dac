"""Image input, with pictures made on the spot."""

import base64
import struct
import zlib

from sparkgap.measure.client import Json, user
from sparkgap.measure.verify.probe import Fault, Probe, Weak, optional, sound
from sparkgap.measure.verify.soundness import mentions, quoted

COLOURS = {"red": (230, 20, 20), "blue": (20, 40, 230), "green": (20, 170, 40)}
QUESTION = "What colour is this image? Answer in one word."
SIDE = 224


def solid_png(colour: str) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", SIDE, SIDE, 8, 2, 0, 0, 0)
    rows = (b"\0" + bytes(COLOURS[colour]) * SIDE) * SIDE
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def with_picture(colour: str, text: str) -> list[Json]:
    url = f"data:image/png;base64,{base64.b64encode(solid_png(colour)).decode()}"
    return user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}])


async def require_images(probe: Probe) -> None:
    with optional("images"):
        await probe.server.chat(with_picture("red", QUESTION), 1)


async def images(probe: Probe) -> str:
    wrong = []
    for colour in COLOURS:
        reply = sound(await probe.ask(with_picture(colour, QUESTION)), f"a {colour} image")
        if not mentions(reply.text, colour):
            wrong.append(f"a {colour} image got {quoted(reply.text)}")
    # One may be named by luck. Even tiny vision models name plain colours.
    if len(wrong) > 1:
        raise Fault(f"images are accepted but not seen: {wrong[0]}")
    if wrong:
        raise Weak(wrong[0])
    return f"{len(COLOURS)} colours named"
