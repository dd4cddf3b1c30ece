import gzip

import pytest

from rankwise.lengths.manifests import blocks, documents


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        data = content.encode() if isinstance(content, str) else content
        path = tmp_path / name
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return path

    return write


@pytest.fixture(params=[None, 1, 40], ids=["line by line", "blocks of a line", "small blocks"])
def any_block_size(request, monkeypatch):
    """Send small files down the paths that large ones take, which must give the same answer."""
    if request.param:
        monkeypatch.setattr(blocks, "FIRST_BLOCK", 1)
        monkeypatch.setattr(blocks, "BLOCK", request.param)
        monkeypatch.setattr(documents, "_CHUNK", 70)
