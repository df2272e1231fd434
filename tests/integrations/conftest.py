"""These tests import their packages outright, and none may skip."""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"it skipped: {report.longrepr}"
    return report
