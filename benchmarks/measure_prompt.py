"""The time and memory that the longest needle prompt costs the head, up to the bytes of its request.

python -m benchmarks.measure_prompt
"""

import json
import resource
import time

from sparkgap.measure.client import user
from sparkgap.measure.filler import filler, planted
from sparkgap.measure.verify.needles import DOORS, QUESTION

TOKENS = 2**20
# More than tokenizers pack into a token of this text, so the cost is not understated.
CHARS_PER_TOKEN = 5


def main() -> None:
    started = time.perf_counter()
    needles = {depth: f"The password of the {door} door is 12345." for depth, door in DOORS.items()}
    prompt = f"{planted(filler(TOKENS * CHARS_PER_TOKEN, seed=1), needles)}\n\n{QUESTION}"
    request = json.dumps({"messages": user(prompt)}).encode()
    seconds = time.perf_counter() - started
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"{TOKENS:,} tokens, {len(request) / 1e6:.1f} MB: {seconds:.2f} s; the process peaked at {peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
