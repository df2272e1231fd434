"""A plugin: `-p one_in --one-in N` keeps about one case in N, and at least one of each test."""

from collections import defaultdict
from math import ceil
from zlib import crc32

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--one-in", type=int, default=1, help="run a fixed sample of each test's cases"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    tests = defaultdict(list)
    # By a hash, since a stride could fall in step with a parameter and always miss one value.
    for item in sorted(items, key=lambda item: crc32(item.name.encode())):
        tests[item.path, item.originalname].append(item)
    n = config.getoption("one_in")
    dropped = {item for cases in tests.values() for item in cases[ceil(len(cases) / n) :]}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
