"""Real releases of engines and kernel libraries, unpacked to be read and never run. Their tests are marked `engine`."""

import hashlib
import subprocess
import sys
import tempfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

from tests.bed.engines import CACHE

SHA256 = {
    "b12x==0.20.0": "bbadc08457cc1c9b70e31dbc13d1a3b877cf087868eac2173f5db424813c2d26",
    "b12x==1.5.1": "8731e23571d8d45db26d78e7699ec0b23e7ba20b52487adf8c1063c8d8b53a3d",
    "flashinfer-python==0.7.6.post1": "f5b75b707a27f4efd876ea3557d82411110d376acca1d0239355553b7d6c3608",
    # For a Spark, and from before V4-Flash-Vision.
    "vllm==0.28.0": "817b8181f7f61b4a62dc1d5d9ab39f2bfb60a6cb86c29879a78a147b85756787",
}
KEPT = ("*.py", "*.dist-info/*", "vllm/_moe_C*.so")


def unpacked(release):
    folder = CACHE / "wheels" / release.replace("==", "-")
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            download = [sys.executable, "-m", "pip", "--quiet", "download", "--no-deps", "--only-binary", ":all:"]
            subprocess.run([*download, "--platform", "manylinux_2_28_aarch64", "-d", scratch, release], check=True)
            (wheel,) = Path(scratch).glob("*.whl")
            with wheel.open("rb") as file:
                assert hashlib.file_digest(file, "sha256").hexdigest() == SHA256[release]
            with zipfile.ZipFile(wheel) as files:
                names = [name for name in files.namelist() if any(fnmatch(name, kept) for kept in KEPT)]
                files.extractall(f"{scratch}/files", names)
            Path(scratch, "files").rename(folder)
    return folder
