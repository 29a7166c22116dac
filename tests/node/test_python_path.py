import pytest

from sparkgap.node.calls import CallError
from sparkgap.node.python_path import resolved, with_first


@pytest.mark.parametrize(
    ("nodes", "recipes", "expected"),
    [
        ("/a:/b", None, "/plugin:/a:/b"),
        ("", None, "/plugin"),  # An empty entry would be the working folder.
        ("/a", "/mine", "/plugin:/mine"),
        ("/a", "", "/plugin"),
        ("/a", "$PYTHONPATH", "/plugin:$PYTHONPATH"),
    ],
)
def test_the_plugin_goes_before_the_path_that_a_rank_would_have_without_it(monkeypatch, nodes, recipes, expected):
    monkeypatch.setenv("PYTHONPATH", nodes)
    env = {"OTHER": "x"} | ({} if recipes is None else {"PYTHONPATH": recipes})
    assert resolved(with_first("/plugin", env), "", "") == {"OTHER": "x", "PYTHONPATH": expected}


def test_an_image_that_cannot_be_read_is_not_taken_for_one_with_no_path():
    with pytest.raises(CallError, match="could not inspect org/image"):
        resolved(with_first("/plugin", {}), "false", "org/image")
