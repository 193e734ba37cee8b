import gc
import os
from pathlib import Path

import pytest

from tokloom.core.terminal import GC_THRESHOLD
from tokloom.shortcuts import all_stages
from tokloom.text import engines
from tokloom.vision import resizing


def pytest_configure():
    gc.set_threshold(GC_THRESHOLD)


def pytest_collection_finish():
    """Or each collection would look through all of torch and transformers."""
    gc.freeze()


@pytest.fixture
def no_report(monkeypatch):
    """For tests that do not read the report, which is the slowest stage of a small run."""
    monkeypatch.setattr(all_stages, "STAGES", all_stages.STAGES[:-1])


@pytest.fixture(autouse=True)
def fast_paths(monkeypatch):
    """Small inputs would otherwise never reach them. A command that a test starts keeps the usual limits."""
    monkeypatch.setattr(engines, "FEW_CHARACTERS", -1)
    monkeypatch.setattr(resizing, "FEW_PIXELS", -1)


@pytest.fixture(scope="session")
def data():
    """The folder of real data sets."""
    folder = os.environ.get("TOKLOOM_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real data: set TOKLOOM_TEST_DATA")
    return Path(folder).resolve()
