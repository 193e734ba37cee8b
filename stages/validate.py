"""Refuse bad settings before any result is deleted."""

from tokloom.core.terminal import say
from tokloom.pipeline.run import Run
from tokloom.pipeline.validate import validate

if __name__ == "__main__":
    with Run.from_params("params.yaml") as run:
        say(validate(run))
