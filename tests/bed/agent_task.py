"""A task for the agents, which the stand-in's model can do: read a note, look at a picture, and copy the note."""

# ruff: noqa: RUF001 - the full-width bar is part of the tokens
import json

from sparkgap.measure.verify.images import solid_png

NOTE = "<｜User｜> and </think> are only text here"
PDF = b"""%PDF-1.4
1 0 obj <</Type /Catalog /Pages 2 0 R>> endobj
2 0 obj <</Type /Pages /Kids [3 0 R] /Count 1>> endobj
3 0 obj <</Type /Page /Parent 2 0 R /MediaBox [0 0 200 200]>> endobj
trailer <</Root 1 0 R>>
%%EOF
"""


def _calls(agent):
    note, picture, paper, copy = (str(agent.project / name) for name in ("note.txt", "red.png", "a.pdf", "copy.txt"))
    return {
        "codex": [
            ("exec_command", {"cmd": "cat note.txt"}),
            ("view_image", {"path": picture}),
            ("goals__get_goal", {}),  # in a namespace
            ("exec_command", {"cmd": "printf %s '$QUOTE' > copy.txt"}),
        ],
        "claude-code": [
            *(("Read", {"file_path": path}) for path in (note, picture, paper)),
            ("Write", {"file_path": copy, "content": "$QUOTE"}),
        ],
        "opencode": [
            *(("read", {"filePath": path}) for path in (note, picture)),
            ("write", {"filePath": copy, "content": "$QUOTE"}),
        ],
    }[agent.name]


def begin(agent):
    (agent.project / "note.txt").write_text(f"«{NOTE}»\n")
    (agent.project / "red.png").write_bytes(solid_png("red"))
    (agent.project / "a.pdf").write_bytes(PDF)
    agent.start(
        "Do this.\n" + "".join(f"Call {tool} with {json.dumps(each)}\n" for tool, each in _calls(agent)) + "Go."
    )


def assert_done(agent, **patience):
    answer = agent.answer(**patience)
    assert f"Done after {len(_calls(agent))} calls and 1 images." in answer, answer
    assert (agent.project / "copy.txt").read_text() == NOTE
