"""The runner, its executors, the work cache, fingerprints and shard boundaries."""
