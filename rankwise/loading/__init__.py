"""Sampler, loaders, resume position and loss weights."""
