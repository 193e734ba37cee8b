import pytest

from tests.training.conftest import qwen, qwen_keys, smollm2_words  # noqa: F401


@pytest.fixture(autouse=True)
def own_datasets_cache(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
