"""A launch comes to what it came to in the last release. `record.py` says what to do after a change on purpose."""

import json

import pytest

from tests.pins.record import CASES, HERE, observe, recorded


@pytest.mark.parametrize("case", CASES)
def test_the_dry_run_identity_and_folder_names_are_as_recorded(case, tmp_path):
    assert observe(case, tmp_path) == json.loads(recorded(case).read_text())


def test_no_recorded_recipe_has_left_the_catalog():
    assert {path.stem for path in (HERE / "recorded").iterdir()} == CASES.keys()
