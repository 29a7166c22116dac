import re

from sparkgap.checks.explain import known_errors
from tests.bed.head import CHECKOUT

CHECKS = CHECKOUT / "src/sparkgap/checks"
PAGE = (CHECKOUT / "docs/troubleshooting.md").read_text()


def test_every_rule_on_hosts_and_the_stack_is_on_the_page():
    sources = [*(CHECKS / f"rules/{name}.py" for name in ("host", "preflight", "deep")), *CHECKS.glob("*/stack/*.py")]
    given = r'(?:finding\(|_figure\(|id=|Finding\.of\(|yield |^    \()\s*"([a-z-]+)",'
    ids = {name for path in sources for name in re.findall(given, path.read_text(), re.M)}
    assert ids == set(re.findall(r"^\| `([a-z-]+)` \|", PAGE, re.M))


def test_whatever_the_page_says_catches_a_failure_exists():
    sources = [*CHECKS.rglob("*.py"), CHECKS.parent / "measure/verify/catalog.py", CHECKS.parent / "deploy/check.py"]
    words = {word for path in sources for word in re.findall(r'"([a-z-]+)"', path.read_text())}
    rows = [row for row in PAGE.partition("## `explain`")[0].splitlines() if row.startswith("|")]
    named = {name for row in rows for name in re.findall(r"`([a-z-]+)`", row.split("|")[-2])}
    assert named - words - set(known_errors()) == {"prepare"}
