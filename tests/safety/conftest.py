import pytest

from tests.safety.support import byte_model
from tests.stored.make import save_byte_tokenizer


@pytest.fixture(scope="session")
def byte_tokenizer(tmp_path_factory):
    """Each byte is its own id, and the EOS is 256."""
    save_byte_tokenizer(folder := tmp_path_factory.mktemp("bytes"))
    return folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A decoder's files, with that tokenizer and a context of 4,096."""
    return byte_model(tmp_path_factory.mktemp("llama"), max_position_embeddings=4096)


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
