"""The built package, used from outside the checkout."""

import email
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.launches.commands import ROOT, launch

pytestmark = pytest.mark.slow
PACKAGES = ("rankwise", "lightning_ext", "accelerate_ext")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel"], cwd=source, check=True, capture_output=True)
    (built,) = source.glob("dist/*.whl")
    zipfile.ZipFile(built).extractall(unpacked := tmp_path_factory.mktemp("unpacked"))
    return unpacked


def test_metadata_and_contents(wheel):
    (info,) = wheel.glob("*.dist-info")
    metadata = email.message_from_string((info / "METADATA").read_text(encoding="utf-8"))
    required = {entry.partition(">")[0] for entry in metadata.get_all("Requires-Dist") if "extra ==" not in entry}
    assert {"numpy", "rich", "torch"} <= required
    assert not {"lightning", "accelerate", "transformers"} & required
    assert {"lightning", "accelerate", "transformers", "plot"} <= set(metadata.get_all("Provides-Extra"))
    assert "rankwise = rankwise.cli.main:main" in (info / "entry_points.txt").read_text()
    assert {path.name for path in wheel.iterdir()} == {*PACKAGES, info.name}
    for package in PACKAGES:
        assert (wheel / package / "py.typed").exists()
        shipped, written = ({path.relative_to(top) for path in (top / package).rglob("*.py")} for top in (wheel, ROOT))
        assert shipped == written


@pytest.mark.parametrize(("kept", "missing"), [("lightning", "accelerate"), ("accelerate", "lightning")])
def test_each_half_works_without_the_other_framework(wheel, tmp_path, kept, missing):
    script = f"""
import sys
sys.modules["{missing}"] = None
import {kept}_ext as half
print(half.__file__, len(list(half.BucketLoader(range(4), [1] * 4, max_tokens=2))))
try:
    import {missing}_ext
except ImportError as error:
    print(error)
"""
    output = launch(tmp_path, "-c", script, PYTHONPATH=str(wheel))
    assert f"{wheel / f'{kept}_ext' / '__init__.py'} 2" in output
    assert f"pip install {missing}" in output
