"""Where lengths come from: manifests, measuring, and the cache."""
