"""Text that a shell would mangle, and a way to see what became of it."""

import json
import re

from tests.bed.head import eventually

NASTY = ['{"say": "it\'s \\"$(touch /srv/owned)\\"", "é": "深度 🙂"}', " `id` ; & | > * $HOME \\ \n'", "", "--x='y'"]


def received(head, rank):
    """The arguments and variables that a stand-in says it got. A worker's lines may reach the head after `ready`."""
    log = eventually(lambda: " env {" in (text := head.run("logs", "--rank", rank).stdout) and text)
    words = [bytes.fromhex(word) for word in json.loads(re.search(r"extra (.*)", log)[1])]
    return words, json.loads(re.search(r"env (.*)", log)[1])
