"""Where batches come from: indexed data, streams, shards, pre-bucketed data and mixes."""
