"""Lengths from the files that describe a dataset. Imports no torch."""

from rankwise.manifests.errors import ManifestError
from rankwise.manifests.reader import Manifest, join, read_lengths, read_manifest

__all__ = ["Manifest", "ManifestError", "join", "read_lengths", "read_manifest"]
