"""Lengths from the files that describe a dataset. Imports no torch."""

from rankwise.lengths.manifests.collector import Manifest
from rankwise.lengths.manifests.errors import ManifestError
from rankwise.lengths.manifests.reader import join, read_lengths, read_manifest

__all__ = ["Manifest", "ManifestError", "join", "read_lengths", "read_manifest"]
