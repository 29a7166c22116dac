"""This process's host memory in bytes, mapped files included."""

import re
from pathlib import Path


def held():
    return _status("VmRSS")


def peak():
    return _status("VmHWM")


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")


def _status(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])
