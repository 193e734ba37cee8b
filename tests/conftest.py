import ctypes
import gc
import platform
from pathlib import Path
from typing import NamedTuple

import pytest

from tests import tiny_models
from tests.runs import real_data
from tokloom.core.terminal import GC_THRESHOLD
from tokloom.media.image import resizing
from tokloom.pipeline import all_stages
from tokloom.pipeline.demo import build_demo
from tokloom.tokenizer import engines

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


class Either(NamedTuple):
    folder: Path
    is_real: bool

    def value(self, on_demo, on_real):
        return on_real if self.is_real else on_demo

    def path(self, in_demo, in_real):
        return self.folder / self.value(in_demo, in_real)


def pytest_configure():
    gc.set_threshold(GC_THRESHOLD)
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory. Tests load hundreds of tokenizers, and each would fault its pages in again.
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)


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
    return real_data() or pytest.skip("needs real data: set TOKLOOM_TEST_DATA")


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's data folder."""
    build_demo(folder := tmp_path_factory.mktemp("data") / "demo")
    return folder


@pytest.fixture(scope="module", params=["demo", "real"])
def either(request, demo):
    """Runs a test on the demo and on real data: `either.path("images", "flickr8k/Images")`."""
    is_real = request.param == "real"
    return Either(request.getfixturevalue("data") if is_real else demo, is_real)


@pytest.fixture(scope="session")
def qwen_files(tmp_path_factory):
    """Qwen2.5-VL's tokenizer, template and configurations. Without the real data, a stand-in for them."""
    if folder := real_data():
        return folder / "tokenizers/qwen2_5_vl"
    return tiny_models.qwen_files(tmp_path_factory.mktemp("qwen_files"))
