"""Build the demo's data."""

from pathlib import Path

from tokloom.core.terminal import program, say
from tokloom.pipeline.demo import build_demo

if __name__ == "__main__":
    with program():
        say(build_demo(Path("data/demo")))
