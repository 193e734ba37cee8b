"""Read, check, sample and split the records."""

from tokloom.core.terminal import say
from tokloom.pipeline.run import Run
from tokloom.pipeline.sample import sample

if __name__ == "__main__":
    with Run.from_params("params.yaml") as run:
        say(sample(run))
