"""No test of `make test` can depend on a tool that the README does not ask for."""

import pytest
from support import need


def test_a_test_that_is_not_slow_is_refused_even_a_tool_that_is_there(monkeypatch):
    monkeypatch.setenv("CI", "true")
    with pytest.raises(pytest.fail.Exception, match="must be marked slow"):
        need("sh")


@pytest.mark.slow
@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_missing_tool_skips_a_slow_test_but_fails_it_under_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    need("sh")
    with pytest.raises(outcome.Exception, match="no-such-tool is not installed"):
        need("no-such-tool")
