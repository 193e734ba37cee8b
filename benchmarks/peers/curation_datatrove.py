"""Near de-duplication through datatrove's four MinHash stages, with FineWeb's settings and two workers."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

if __name__ == "__main__":
    source, out = sys.argv[1:]
    config = minhash.MinhashConfig(n_grams=5, num_buckets=14, hashes_per_bucket=8)
    signatures, buckets, removed = (f"{out}/{name}" for name in ("signatures", "buckets", "removed"))
    writer = JsonlWriter(f"{out}/kept", compression=None)
    stages = [
        (2, [JsonlReader(source), minhash.MinhashDedupSignature(signatures, config=config)]),
        (config.num_buckets, [minhash.MinhashDedupBuckets(signatures, buckets, config=config)]),
        (1, [minhash.MinhashDedupCluster(buckets, removed, config=config)]),
        (2, [JsonlReader(source), minhash.MinhashDedupFilter(removed), writer]),
    ]
    for number, (tasks, pipeline) in enumerate(stages):
        logs = f"{out}/logs/{number}"
        LocalPipelineExecutor(
            pipeline, tasks, workers=min(tasks, 2), logging_dir=logs, start_method="fork"
        ).run()
