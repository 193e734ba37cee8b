"""Encode each distinct image."""

from tokloom.core.terminal import say
from tokloom.pipeline.encode import encode
from tokloom.pipeline.run import Run

if __name__ == "__main__":
    with Run.from_params("params.yaml") as run:
        say(encode(run))
