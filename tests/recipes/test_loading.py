import codecs
import contextlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sparkgap.config import loading
from sparkgap.core.errors import SparkgapError
from sparkgap.plan.jobs import find_jobs
from tests.recipes.offline import plan_of, survey_of

RECIPE = """# The model is small, and so is its context.
engine = "vllm"
model = "org/model"
args = [
    "--max-model-len", "{context}",
    "--limit-mm-per-prompt", '{"image": 8}',
]

[env]
MODE = "fast"

[settings.context]
type = "int"
default = 4096
help = "Tokens a request may hold: é"
"""


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("model =", "modle =", 3, "unknown key `modle`.\n  Fix: did you mean `model`?"),
        ("engine =", "Engine =", 2, "did you mean `engine`?"),
        ('"vllm"', '"vlm"', 2, "did you mean `vllm`?"),
        ("default =", "defualt =", 14, "did you mean `default`?"),
        ("[env]", "[evn]", 9, "unknown key `evn`"),
        ("{context}", "{contxt}", 5, "did you mean `context`?"),
        ('"fast"', '"{rnak}"', 10, "did you mean `rank`?"),
        ("8}'", "8'", 6, "not valid JSON"),
        ("8}'", "8}}'", 6, "not valid JSON"),
        ('{"image"', "{image", 6, "not valid JSON"),
        ("= 4096", '= "many"', 12, "a whole number"),
        ('"org/model"', '"./model"', 3, "a hub id or an absolute folder"),
        ('"org/model"', "org/model", 3, "not valid TOML"),
        ('"org/model"', "“org/model”", 3, "straight quotes"),
        ("args = [", "port = 9000\nargs = [", 4, "under [settings]"),
        ("[settings.context]", "[settings]\nmemguard_gb = 3\n[settings.context]", 13, "did you mean `memguard_gib`?"),
        ("model = ", "model =\u00a0", 3, "special space"),
        ("args = [", "required_nodes = true\nargs = [", 4, "valid integer"),
        ("args = [", "required_nodes = 0\nargs = [", 4, "greater than or equal to 1"),
        ("args = [", 'docker_image = "--privileged"\nargs = [', 4, "an image name"),
        ("args = [", "required_nodes = 2\ntensor_parallel_size = 3\nargs = [", 4, "do not spread evenly"),
        ("args = [", "format = 2\nargs = [", 4, "upgrade sparkgap"),
        ("args = [", 'args = ["--api-key=x",', 4, "`api_key` setting"),
        ("settings.context", "settings.rank", 12, "cannot name a setting"),
        ("[settings.context]", "[settings]\nport = 70000\n[settings.context]", 13, "at most 65535"),
        ('engine = "vllm"', "", 1, "`engine` is missing"),
    ],
)
def test_a_mistake_is_refused_with_file_line_and_fix(write, old, new, line, words):
    path = write(RECIPE.replace(old, new))
    with pytest.raises(SparkgapError) as refusal:
        loading.load(path)
    assert str(refusal.value).startswith(f"{path}:{line}: ")
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + RECIPE.replace("\n", "\r\n").encode(),
        RECIPE.encode("utf-16"),
        RECIPE.replace("\n", " \t\n  ").replace('"org/model"', '" org/model "').encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(write, saved):
    assert loading.load(write(saved)).recipe == loading.load(write(RECIPE)).recipe


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("startr", "did you mean `starter`?"),
        ("gone.toml", "no such file"),
        ("/", "directory"),
        ("/dev/zero", "256 KiB"),
    ],
)
def test_what_is_no_recipe_is_named_as_such(source, words):
    with pytest.raises(SparkgapError) as refusal:
        loading.load(source)
    assert words in str(refusal.value)


def test_catalog_recipes_pin_their_models_and_say_what_they_ran_on():
    recipes = [loading.load(name).recipe for name in loading.catalog_names()]
    assert recipes
    assert all(len(recipe.model_revision) == 40 and recipe.run_on for recipe in recipes)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(RECIPE)), st.integers(0, 12), st.text("[]{}\"'=.,#\n\\ 0az\0\u2028", max_size=4))
def test_any_damage_gives_a_recipe_or_a_message(write, at, length, text):
    with contextlib.suppress(SparkgapError):
        assert loading.load(write(RECIPE[:at] + text + RECIPE[at + length :])).recipe.engine == "vllm"


STEP = '[steps.s{0}]\nstart_from = ["{1}", "{2}"]\n'


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.toml", "\n" + "a." * 100_000 + "a = 1", ":2: this key has over 20 parts"),
        ("a.toml", "[[" + "'a' . \"b\"." * 15_000 + "a]]", "over 20 parts"),
        ("a.toml", "x = { y = '#', " + "a." * 100_000 + "a = 1 }", "over 20 parts"),
        ("a.toml", "required_nodes = 0x" + "1" * 100_000, "number is far too long"),
        ("a.toml", RECIPE + "".join(STEP.format(n, "model", "model") for n in range(101)), "over 100 steps"),
        ("a.yaml", "x: [" + "a," * 100_000 + "]", "far larger or deeper"),
        ("a.yaml", "x: " + "[" * 200_000, "far larger or deeper"),
        ("a.yaml", "defaults: {x: 0x" + "1" * 100_000 + "}", "number is far too long"),
    ],
    ids=lambda text: text[:20],
)
def test_what_would_take_minutes_to_parse_is_refused_first(write, name, text, words):
    with pytest.raises(SparkgapError, match=words):
        loading.load(write(text, name))


@pytest.mark.parametrize("quoted", ['"\\"{}"', "'{}'", '"""\n" ""{}"""', "'''\n' ''{}'''", "'' # {}"])
def test_dots_and_digits_in_a_text_or_a_comment_are_no_key(write, quoted):
    assert loading.load(write(f"description = {quoted.format('1' * 2000 + '.a' * 50)}\n{RECIPE}")).recipe.model


def test_steps_that_share_their_inputs_are_each_planned_once(write):
    names = ["model", "model", *(f"s{n}" for n in range(100))]
    steps = "".join(STEP.format(n, *names[n : n + 2]) for n in range(100))
    recipe = write(RECIPE.replace("args = [", 'args = ["{s99}",') + steps)
    assert len(find_jobs(survey_of(recipe), plan_of(recipe))) == 100
