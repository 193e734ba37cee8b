"""Which stages a change reruns, by dvc.yaml and the stamps of `validate`. DVC confirms some elsewhere."""

import shutil
import sys

import pytest
import yaml

from tests.runs import ROOT, command, tree

STAGES = yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"]
LAST = {"pack", "export", "report"}


def downstream(changed):
    """With every stage that depends on their outputs. dvc.yaml is in the order of the pipeline."""
    stages, outs = set(), []
    for name, stage in STAGES.items():
        if name in changed or any(f"{dep}/".startswith(f"{out}/") for dep in stage["deps"] for out in outs):
            stages.add(name)
            outs += [out for out in stage["outs"] if isinstance(out, str)]
    return stages


@pytest.mark.parametrize(
    ("key", "wanted"),
    [
        ("text_max_len", {"tokenise", *LAST}),
        ("image_max_len", {"encode", "vbpe", *LAST}),
        ("vbpe", {"vbpe", *LAST}),
        ("model", {"tokenise", "encode", "vbpe", *LAST}),
        ("pack", LAST),
        ("export", {"export", "report"}),
        ("runtime", set()),
    ],
)
def test_a_parameter_reruns_the_stages_that_read_it(key, wanted):
    readers = {name for name, stage in STAGES.items() if key in stage.get("params", ())}
    assert downstream(readers - {"validate"}) == wanted


@pytest.fixture(scope="module")
def stamps(repository, tmp_path_factory):
    """Gives the stamps of a copy of the repository, whose package is edited first."""
    folder = shutil.copytree(repository, tmp_path_factory.mktemp("stamps") / "project")

    def stamps(module=None):
        if module:
            with open(folder / f"tokloom/{module}.py", "a") as file:
                file.write("EDITED = True\n")
        command(sys.executable, "-m", "stages.validate", cwd=folder)
        return tree(folder / "intermediate/validate")

    return stamps


@pytest.mark.parametrize(
    ("module", "wanted"),
    [
        ("tokenizer/engines", {"tokenise", *LAST}),
        ("chat/rendering", {"tokenise", *LAST}),
        ("sources/formats/csv", {"sample", *LAST}),
        ("vbpe/kernels", {"vbpe", *LAST}),
        ("export/streams", {"export"}),
        ("store/writer", STAGES.keys() - {"validate"}),
        ("cli/run", set()),
    ],
)
def test_edited_code_changes_the_stamps_of_the_stages_that_run_it(stamps, module, wanted):
    before, after = stamps(), stamps(module)
    assert {name.removesuffix(".json") for name in after if after[name] != before[name]} == wanted
