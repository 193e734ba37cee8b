import os
from pathlib import Path

import pytest

from tokloom.text import engines
from tokloom.vision import resizing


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
