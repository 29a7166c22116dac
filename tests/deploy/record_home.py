"""Records a home as a power cut leaves it, in the middle of `tune`, for `test_stored_home.py`.

When a release changes a stored format, run this with that release, as root, and keep the earlier recordings:

    .venv/bin/python -m tests.deploy.record_home tests/deploy/format-2-served

The home is on a host of the test bed, where its paths and its port are the same on every machine.
"""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.bed import hosts
from tests.bed.standin_hub import standin_hub

FILES = {"config.json": b"{}", "tokenizer.json": b'{"a": 0}'}
BENCH = ["--kinds=prose", "--streams=1", "--tokens=9", "--prefill=none", "--repeats=2"]
TUNE = ["tune", "--yes", "--quick", "--minutes=0", *BENCH]
RECIPE = """\
engine = "command"
model = "org/model"
args = ["standin-engine", "--port", "{engine_port}", "--gap-s=0.2", "--name", "{label}", "{served}", "{batch}"]

[steps.served]
start_from = ["model"]

[settings]
label = "first"
batch = { default = 1, tune = [2] }
"""


@contextlib.contextmanager
def host(folder, warm=None):
    """Yields the `sparkgap` command, the folder that it sees as /srv/head, and its hub."""
    with hosts.Bed(folder / "bed", 1) as bed, bed.on_head(), standin_hub(FILES) as hub:
        head, home = bed.head(folder / "head", warm), bed.hosts[0].home
        head.env = {"HOME": "/srv/head", "PATH": hosts.PATH, "SPARKGAP_HOME": "/srv/head/home"}
        head.env |= {"HF_HUB_CACHE": "/srv/head/hub", "HF_ENDPOINT": hub.url}
        head.url, head.state = "http://127.0.0.1:8888", home / "home/state"
        try:
            yield head, home, hub
        finally:
            head.close()


def restore(recording, home):
    """Git keeps no times, and stamps and records hold them. The mark on a home's ranks differs by machine."""
    shutil.copytree(recording, home, symlinks=True, dirs_exist_ok=True)
    for name, time in json.loads((home / "times.json").read_text()).items():
        os.utime(home / name, ns=(time, time))
    machine = Path("/etc/machine-id")
    owner = hashlib.sha256((machine.read_bytes() if machine.exists() else b"") + b"/srv/head/home/state")
    (home / "home/state/runs/OWNER").rename(home / "home/state/runs" / owner.hexdigest()[:8])


def record(target):
    with tempfile.TemporaryDirectory() as scratch, host(Path(scratch)) as (head, home, _):
        (home / "mine.toml").write_text(RECIPE)
        head.up("/srv/head/mine.toml")
        head.run("restart", "--set=label=second")
        head.run("bench", *BENCH)
        head.run(*TUNE)
        left_out = shutil.ignore_patterns(".*", "node.zip", "lock", "*.lock")
        shutil.copytree(home, target, symlinks=True, ignore=left_out)
    (runs,) = (target / "home/state/runs").iterdir()
    runs.rename(runs.with_name("OWNER"))
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    for path in (target / "home/state").rglob("*.json"):
        path.write_text(path.read_text().replace(boot, "an-earlier-boot"))
    timed = [path for folder in ("hub", "home/cache/derived") for path in sorted((target / folder).rglob("*"))]
    times = {str(path.relative_to(target)): path.stat().st_mtime_ns for path in timed if path.is_file()}
    (target / "times.json").write_text(json.dumps(times, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
