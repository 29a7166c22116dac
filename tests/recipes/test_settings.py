import pytest

from sparkgap.config import loading
from sparkgap.config import settings as config
from sparkgap.config.request import Request
from sparkgap.config.saving import save
from sparkgap.core.errors import SparkgapError, UsageError

RECIPE = """engine = "vllm"
model = "org/model"
[settings]
context = { type = "int", default = 1, min = 1 }
thinking = true
port = 9000
"""
CONFIG = "home/config/config.toml"


@pytest.fixture
def resolve_settings(write):
    def resolve_settings(*assignments):
        recipe_file = loading.load(write(RECIPE))
        chosen = config.resolve_settings(recipe_file, Request.of(recipe_file.source, list(assignments)))
        return {name: each.value for name, each in chosen.items()}

    return resolve_settings


def test_each_source_overrides_the_weaker_ones(resolve_settings, monkeypatch):
    assert (resolve_settings()["context"], resolve_settings()["port"]) == (1, 9000)
    save({"context": 2})
    assert resolve_settings()["context"] == 2
    save({"context": 3}, recipe="mine")
    save({"context": 9}, recipe="another")
    assert resolve_settings()["context"] == 3
    monkeypatch.setenv("SPARKGAP_CONTEXT", "4")
    assert resolve_settings()["context"] == 4
    assert resolve_settings("context=5")["context"] == 5


def test_values_are_read_as_people_type_them(resolve_settings):
    chosen = resolve_settings("thinking=Off", " context = 8_192 ", "workers=a, me@b ,", "api_key=on")
    assert [chosen[name] for name in ("thinking", "context", "workers", "api_key")] == [False, 8192, "a,me@b", "on"]


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("contxt=1", "did you mean `context`?"),
        ("context=0", "at least 1"),
        ("context", "no value"),
        ("port=off", "Port that the gateway listens on"),
        ("stall_s=nan", "a number"),
        ("workers=-oProxyCommand=true", "SSH targets"),
        ("workers=a,a", "once"),
        ("host=127.0.0.1:80", "no port"),
        ("api_key=sk-secret", "auto, on, off"),
    ],
)
def test_a_wrong_assignment_is_wrong_usage(resolve_settings, assignment, words):
    with pytest.raises(UsageError) as refusal:
        resolve_settings(assignment)
    assert words in str(refusal.value)
    assert "sk-secret" not in str(refusal.value)


@pytest.mark.parametrize("declared", ['default = "31", choices = [15, 31]', 'default = 31, choices = ["15", "31"]'])
def test_quotes_around_only_the_default_or_only_the_choices_are_named(write, declared):
    with pytest.raises(SparkgapError, match="both be text in quotes"):
        loading.load(write(f"{RECIPE}width = {{ {declared} }}"))


def test_a_misspelt_variable_is_refused_and_another_recipes_is_not(resolve_settings, monkeypatch):
    monkeypatch.setenv("SPARKGAP_DRAFT_TOKENS", "5")
    assert "draft_tokens" not in resolve_settings()
    monkeypatch.setenv("SPARKGAP_PROT", "1")
    with pytest.raises(SparkgapError, match=r"SPARKGAP_PROT: unknown setting `prot`.\n.*`port`"):
        resolve_settings()


def test_a_misspelt_saved_setting_is_refused_with_its_line(resolve_settings, write):
    path = write('\ufeffformat = 1\r\n[settings]\r\ndtype = "float32"\r\nworkres = "b"\r\n', CONFIG)
    with pytest.raises(SparkgapError, match=rf"{path}:4: unknown setting `workres`.\n.*`workers`"):
        resolve_settings()


def test_saving_keeps_the_users_lines(resolve_settings, write):
    write("# mine\n[settings]\nport = 1234 # the firewall's\n", CONFIG)
    save({"workers": "b"})
    assert (resolve_settings()["port"], resolve_settings()["workers"]) == (1234, "b")
    assert all(kept in config.config_path().read_text() for kept in ("# mine", "# the firewall's", "format = 1"))
