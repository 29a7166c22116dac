import pytest

from sparkgap.node import logfile
from sparkgap.node.logfile import Log


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(logfile, "SEGMENT_BYTES", 50)


def copy(source, target):
    while (found := source.read(target.end(), 30))[1]:
        target.append(found[1], found[0])


def content(log):
    return b"".join(path.read_bytes() for path in sorted(log.folder.iterdir()))


def test_a_long_log_keeps_its_boot_and_its_end_in_bounded_space(tmp_path):
    log = Log(tmp_path)
    for number in range(500):
        log.append(b"line %04d\n" % number)
    assert content(log).startswith(b"line 0000\n")
    assert content(log).endswith(b"line 0498\nline 0499\n")
    assert len(content(log)) <= logfile.SEGMENTS * 50


def test_a_mirror_that_fell_behind_skips_what_is_gone_and_repeats_nothing(tmp_path):
    source, mirror = Log(tmp_path / "source"), Log(tmp_path / "mirror")
    for number in range(200):
        source.append(b"line %04d\n" % number)
        if number in (1, 2, 199):
            copy(source, mirror)
    lines = content(mirror).splitlines()
    assert lines == sorted(set(lines))
    assert (lines[0], lines[-1], mirror.end()) == (b"line 0000", b"line 0199", source.end())
