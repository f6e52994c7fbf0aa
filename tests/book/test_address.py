import runpy
import shutil
from pathlib import Path

import nbformat
import pytest
import yaml

ROOT = Path(__file__).parents[2]
write_address = runpy.run_path(ROOT / "scripts" / "address.py")["write_address"]


def test_an_address_reaches_every_chapter_and_the_buttons_and_can_be_changed(tmp_path):
    shutil.copytree(ROOT / "book", tmp_path / "book")
    shutil.copy(ROOT / "_config.yml", tmp_path)
    write_address(tmp_path, "https://github.com/OWNER/OLD")
    write_address(tmp_path, "https://github.com/OWNER/NAME.git")
    config = yaml.safe_load((tmp_path / "_config.yml").read_text())
    assert config["repository"]["url"] == "https://github.com/OWNER/NAME"
    assert config["launch_buttons"]["colab_url"] == "https://colab.research.google.com"
    for chapter in ROOT.glob("book/*.ipynb"):
        before, after = (nbformat.read(root / "book" / chapter.name, 4).cells for root in (ROOT, tmp_path))
        (changed,) = [new.source for old, new in zip(before, after, strict=True) if old != new]
        assert '\nREPOSITORY = "https://github.com/OWNER/NAME"\n' in changed


@pytest.mark.parametrize(
    "url", ["", "OWNER/NAME", "https://github.com/OWNER", 'https://github.com/OWNER/"NAME']
)
def test_anything_but_a_github_repository_is_refused(tmp_path, url):
    with pytest.raises(SystemExit, match="Give https"):
        write_address(tmp_path, url)
