"""Ways to run tokloom, and small inputs to run it on."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tokloom.pipeline.all_stages import run_all
from tokloom.pipeline.run import Run
from tokloom.pipeline.settings import build_settings

ROOT = Path(__file__).parents[1]
GPT2 = "openai-community/gpt2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def real_data():
    """The folder of real data sets, or None."""
    folder = os.environ.get("TOKLOOM_TEST_DATA")
    return Path(folder).resolve() if folder and Path(folder).is_dir() else None


def settings_for(out, preset="captions", **keys):
    """`pack__max_len=512` sets pack.max_len. By default, one process and a work cache beside `out`."""
    layers = [{"runtime": {"workers": 1, "work_dir": str(Path(out).parent / ".work")}}]
    for key, value in keys.items():
        value = str(value) if isinstance(value, Path) else value
        for name in reversed(key.split("__")):
            value = {name: value}
        layers.append(value)
    return build_settings(preset, layers)


def build(out, preset="captions", **keys):
    """Run all stages in this process, and return their summaries."""
    with Run.open(settings_for(out, preset, **keys), Path(out)) as run:
        return "\n".join(run_all(run))


def command(*words, cwd=None, status=0, env=None):
    """Run a program of this environment, and check its exit status."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {
        **os.environ,
        "PATH": path,
        "DVC_NO_ANALYTICS": "1",
        "PYTHONDONTWRITEBYTECODE": "",
        **(env or {}),
    }
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def cli(*words, **options):
    return command(sys.executable, "-m", "tokloom", *words, **options)


def tree(folder):
    """The digest of each visible file below a folder."""
    names = (path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())
    visible = sorted(name for name in names if "/." not in f"/{name}")
    return {name: hashlib.sha256(Path(folder, name).read_bytes()).hexdigest() for name in visible}


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_photo(path, seed, size=(64, 48)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)).save(path)
    return path


def slow_unless(names, *quick):
    """Parameters of which `make test` takes only some: a real model's tokenizer takes seconds to load."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]
