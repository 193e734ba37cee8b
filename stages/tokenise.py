"""Tokenise the sampled records."""

from tokloom.core.terminal import say
from tokloom.pipeline.run import Run
from tokloom.pipeline.tokenise import tokenise

if __name__ == "__main__":
    with Run.from_params("params.yaml") as run:
        say(tokenise(run))
