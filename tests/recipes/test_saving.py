"""The writer of config.toml changes what it is asked to, and nothing else."""

import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkgap.config.saving import _edited, save, save_all
from sparkgap.config.settings import config_path, saved_config
from sparkgap.core.errors import SparkgapError

TEXT = """# Büro
format = 1

[recipes.starter]  # the small one
dtype = 'bfloat16'

[settings]
# above
port   = 9000  # beside
admission = false # off for now
"""
LAYOUTS = [
    "",
    TEXT,
    TEXT.rstrip(),
    "settings.port = 1\nrecipes.starter.dtype = 'a'\n",
    "settings = { port = 1 }\nrecipes = { starter = { dtype = 'a' } }\n",
    "[recipes.starter]\ndtype = 'a'\n[settings]\nport = 1\n[recipes.other]\nport = 2\n",
    "[recipes]\nstarter.dtype = 'a'\n\n[settings]\n\n# the end",
]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path))
    config_path().parent.mkdir(exist_ok=True)
    return config_path()


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_an_edit_and_its_undoing_leave_the_file_as_it_was(path, encoding, end):
    (real := path.parent.parent / "dotfile").write_bytes(before := TEXT.replace("\n", end).encode(encoding))
    real.chmod(0o664)
    path.symlink_to(real)
    save_all({None: {"port": 1, "hold_s": 2.0}, "org/model.v2": {"context": 3}})
    after = TEXT.replace("9000", "1") + 'hold_s = 2.0\n\n[recipes."org/model.v2"]\ncontext = 3\n'
    assert real.read_bytes() == after.replace("\n", end).encode(encoding)
    save_all({None: {"port": 9000, "hold_s": None}, "org/model.v2": {"context": None}})
    assert (real.read_bytes(), real.stat().st_mode & 0o777, path.is_symlink()) == (before, 0o664, True)


def test_a_removed_setting_leaves_its_comments(path):
    path.write_text(TEXT)
    save({"port": None, "admission": None})
    assert path.read_text().endswith("[settings]\n# above\n# beside\n# off for now\n")


@given(
    st.sampled_from(LAYOUTS),
    st.sampled_from([["settings"], ["recipes", "starter"], ["recipes", 'a "b".c']]),
    st.sampled_from(["port", "dtype"]),
    st.none() | st.booleans() | st.integers() | st.text(),
)
def test_any_value_is_read_back_from_any_layout(text, keys, name, value):
    table = tomllib.loads(edited := _edited(text, keys, name, value))
    for key in keys:
        table = table.get(key, {})
    assert table.get(name) == value
    assert edited.count("#") >= text.count("#")


def test_writers_at_once_lose_nothing(path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: save({f"s{number}": number}), range(8)))
    assert len(saved_config().settings) == 8


def test_a_file_that_could_not_be_read_again_is_not_written(path):
    path.write_text(TEXT)
    with pytest.raises(SparkgapError, match="256 KiB"):
        save({"port": 1, "served_name": "x" * 300_000})
    assert path.read_text() == TEXT
