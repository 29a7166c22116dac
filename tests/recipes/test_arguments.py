import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkgap.recipes.placeholders import fill_argument

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters(exclude_characters="{", codec="utf-8")),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc ", max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(json_values)
def test_json_needs_no_escaping_and_may_wear_shell_quotes(value):
    text = json.dumps({"key": value})
    assert fill_argument(text, {}) == fill_argument(f"'{text}'\n", {}) == text
    assert fill_argument(f"--flag='{text}'", {}) == f"--flag={text}"


@given(st.text())
def test_a_value_stays_text_inside_json(text):
    filled = fill_argument('{"name":"<{name}>","on":{on},"k":{k}}', {"name": text, "on": True, "k": 3})
    assert json.loads(filled) == {"name": f"<{text}>", "on": True, "k": 3}


@pytest.mark.parametrize(
    "text", ["'quoted'", "[::1]:80", "{{ message }}", "{% if x %}", "{ echo; }", " $(id) ", "", '{"a": 1} and more']
)
def test_other_text_is_left_alone(text):
    assert fill_argument(text, {}) == text


def test_a_value_is_not_searched_for_placeholders():
    assert fill_argument("a{name}", {"name": "{rank}", "rank": 1}) == "a{rank}"


def test_json_from_a_setting_must_parse_too():
    with pytest.raises(ValueError, match="character"):
        fill_argument("{config}", {"config": '{"a":'})
