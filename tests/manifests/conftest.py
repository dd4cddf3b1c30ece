import gzip

import pytest

from rankwise.lengths.manifests import text


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        data = content.encode() if isinstance(content, str) else content
        path = tmp_path / name
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return path

    return write


@pytest.fixture(params=[None, 7], ids=["one block", "small blocks"])
def any_block_size(request, monkeypatch):
    """Cut small files into blocks as large ones are, which must give the same answer."""
    if request.param:
        monkeypatch.setattr(text, "BLOCK_SIZE", request.param)
