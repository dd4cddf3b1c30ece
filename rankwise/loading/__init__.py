"""The sampler, the loader and its public forms, and the collators."""
