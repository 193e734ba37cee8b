import pytest

from tests.training.conftest import qwen, qwen_keys, smollm2_words  # noqa: F401
from tokloom.shortcuts import all_stages as stages


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(stages, "STAGES", stages.STAGES[:-1])


@pytest.fixture(autouse=True)
def own_datasets_cache(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
