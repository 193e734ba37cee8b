"""Virtual environments that hold what a user's would, without downloading or unpacking it again."""

import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.runs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def needed_by(requirements):
    """The names of the installed distributions that these need, however indirectly."""
    seen, waiting = set(), list(map(Requirement, requirements))
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras} - {extra for other, extra in seen if other == name}:
            seen.add((name, extra))
            if name == "tokloom":
                listed = PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
            else:
                listed = metadata.requires(name) or ()
            inner = map(Requirement, listed)
            waiting += [one for one in inner if not one.marker or one.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen} - {"tokloom"}


def pins():
    """This environment's versions. With any others, pip would overwrite its packages through the links."""
    return "".join(f"{name}=={metadata.version(name)}\n" for name in sorted(needed_by(["tokloom[all]"])))


def lend(folder, *requirements):
    """Make an environment with links to what the requirements need, and without tokloom itself.

    pip then finds those satisfied. A package that pyproject.toml does not name is absent, as for a user.
    """
    if not folder.exists():
        venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for distribution in map(metadata.distribution, needed_by(requirements)):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
        for entry in distribution.entry_points.select(group="console_scripts"):
            script = Path(sys.executable).with_name(entry.name).read_text().partition("\n")[2]
            (folder / "bin" / entry.name).write_text(f"#!{folder}/bin/python\n{script}")
            (folder / "bin" / entry.name).chmod(0o755)
    return folder
