import gc
import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# Jobs take every core that they may use, so each of pytest-xdist's workers gets one of its own.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(worker.removeprefix("gw")) % len(cores)]])
    os.environ["OMP_NUM_THREADS"] = "1"

# Tracing makes millions of small objects, and at the usual threshold the collector looks through them again and again.
gc.set_threshold(100_000, 20, 20)

# Each is slow to build, so the tests that use it go to one worker. The others go by file.
GROUPS = {"detector": "forks", "drafted": "drafted", "result": "drafted", "writer": "writer", "trained": "trained"}
# These groups go first, so that the workers finish together.
LONGEST = "forks", "drafted", "writer", "test_whole_claim", "test_verify", "test_train", "test_traced"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            shared = (group for fixture, group in GROUPS.items() if fixture in item.fixturenames)
            item.add_marker(pytest.mark.xdist_group(next(shared, item.path.stem)))
    items.sort(key=lambda item: item.get_closest_marker("xdist_group").args[0] not in LONGEST)


def pytest_configure(config):
    if not config.getoption("numprocesses"):  # the process that only hands out tests need not import torch
        config.pluginmanager.import_plugin("shared_fixtures")
