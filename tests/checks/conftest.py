from tests.checks.cases import desk, home  # noqa: F401 - fixtures
