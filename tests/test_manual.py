"""Runs the manual's examples with a tiny model, and compares what they print with the page."""

import doctest
import re
import shlex
import subprocess
from dataclasses import replace

import pytest

from runtime.adapters import sam2_tracker
from runtime.model.bundle import Bundle, write_bundle
from runtime.model.catalog import DEFAULT_MODEL
from runtime.model.network import random_weights
from tests.support import ROOT
from tests.support.command import occjepa
from tests.support.fake_tracker import BoxFiller

BLOCK = re.compile(r"```(python|console)\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
PAGES = [*ROOT.glob("docs/*.md"), ROOT / "README.md"]


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, monkeypatch, micro_bundle):
    config = replace(Bundle.open(micro_bundle).config, crop_rule="remembered")
    (tmp_path / "models").mkdir()
    write_bundle(tmp_path / "models" / DEFAULT_MODEL, config, random_weights(config))
    monkeypatch.setattr("runtime.model.catalog._SHIPPED", tmp_path / "models")
    monkeypatch.setattr(sam2_tracker, "load_sam", lambda *_: None)
    monkeypatch.setattr(sam2_tracker, "Sam2Tracker", BoxFiller)
    monkeypatch.chdir(tmp_path)


def assert_shown(printed, shown):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, printed, flags), printed


def run(command, capsys):
    if command.startswith("occjepa "):
        return occjepa(capsys, *shlex.split(command)[1:])[1]
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("pages", ["api", "cli formats", "guide", "streaming"])
def test_the_examples_print_what_is_shown(pages, capsys):
    text, names = "".join((ROOT / f"docs/{x}.md").read_text() for x in pages.split()), {}
    blocks = BLOCK.findall(text)
    assert blocks
    for language, code, shown in blocks:
        if language == "python":
            exec(code, names)
            assert_shown(capsys.readouterr().out, shown)
            continue
        for command, output in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", code, re.MULTILINE):
            assert_shown(run(command, capsys), output)
    names.clear()  # which closes an Engine that a page left open


@pytest.mark.parametrize("path", sorted(PAGES), ids=lambda path: path.stem)
def test_links_lead_somewhere(path):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", path.read_text()):
        target = path.parent / name if name else path
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
