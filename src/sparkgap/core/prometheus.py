"""Reads an engine's `/metrics`."""

import math
import re
from collections.abc import Iterator

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


def samples(text: str, names: str) -> Iterator[Sample]:
    """Yields the finite samples whose name matches the pattern `names`. Skips a line that does not parse."""
    for line in re.finditer(rf"^(?:{names})[{{ \t].*", text, re.MULTILINE):
        try:
            sample = next(iter(text_string_to_metric_families(line[0]))).samples[0]
            if math.isfinite(sample.value):
                yield sample
        except (ValueError, LookupError, OverflowError):
            continue
