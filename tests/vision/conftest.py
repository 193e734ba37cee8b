import pytest

from tests import tiny_models


@pytest.fixture(scope="module")
def photos(either):
    return sorted(either.path("images", "flickr8k/Images").iterdir())


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, request):
    """`tiny("clip")` is the folder of that tiny model, built once."""
    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            needs = [request.getfixturevalue("qwen_files")] if name == "qwen2_5_vl" else []
            getattr(tiny_models, name)(root / name, *needs)
        return str(root / name)

    return folder
