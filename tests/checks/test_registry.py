"""The rules' declarations, and the manual's tables of findings against them."""

import re

import pytest

from sparkgap.checks import run  # noqa: F401 - it registers the rules that are not named below
from sparkgap.checks.known_errors import known_errors
from sparkgap.checks.rules import deep, host, preflight, registry, stack
from sparkgap.core.finding import Finding
from sparkgap.engines.vllm import Vllm
from sparkgap.measure.verify import catalog
from tests.bed.head import CHECKOUT

CHECKS, TROUBLESHOOTING = ((CHECKOUT / f"docs/{page}.md").read_text() for page in ("checks", "troubleshooting"))
ON_MACHINES = [preflight.head_rule, preflight.node_rule, host.host_rule, host.cluster_rule]
ON_MACHINES += [stack.stack_rule, deep.deep_rule]


def test_the_manual_lists_every_finding():
    rows = re.findall(r"(?m)^\| `([a-z0-9-]+)` \|", CHECKS.partition("### Before the rules")[2] + TROUBLESHOOTING)
    assert set(rows) == registry.SUGGESTS_WAIVER.keys()


def test_troubleshooting_lists_the_findings_on_hosts_and_the_stack():
    declared = {id for rules in ON_MACHINES for rule in rules.rules for id in rule.ids}
    assert set(re.findall(r"(?m)^\| `([a-z0-9-]+)` \|", TROUBLESHOOTING)) == declared


def test_whatever_troubleshooting_says_catches_a_failure_exists():
    rows = [row for row in TROUBLESHOOTING.partition("## `explain`")[0].splitlines() if row.startswith("|")]
    named = {name for row in rows for name in re.findall(r"`([a-z-]+)`", row.split("|")[-2])}
    existing = {*registry.SUGGESTS_WAIVER, *known_errors(), *catalog.NAMES}
    assert named - existing == {"prepare"}


@pytest.fixture
def new_rule(monkeypatch):
    monkeypatch.setattr(registry, "SUGGESTS_WAIVER", {})
    return registry.RuleSet()


def gives(id):
    yield Finding(id=id, severity="info", message="", fix="")


def test_a_rule_that_gives_an_undeclared_id_fails_the_test_that_runs_it(new_rule):
    new_rule("declared")(gives)
    assert [finding.id for finding in new_rule.run("vllm", "declared")] == ["declared"]
    with pytest.raises(UserWarning, match="Undeclared finding id other, from gives"):
        list(new_rule.run("vllm", "other"))


def test_a_rule_runs_only_for_its_engines(new_rule):
    new_rule("one", engines=[Vllm])(gives)
    assert [len(list(new_rule.run(engine, "one"))) for engine in ("vllm", "sglang", "")] == [1, 0, 0]
