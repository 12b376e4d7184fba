import re
import shlex

import pytest

from detector.cli.arguments import parse
from detector.config import load_config
from detector.studies.study import load_study
from docs import make_reference
from tests.helpers import ROOT, put

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
COMMAND = re.compile(r"(?m)^(?:detector (?=[a-z-]+ \S)|(?:python|torchrun .*) (train|evaluate|export)\.py)(.*)")
COMMANDS = [f"{script} {rest}" for page in PAGES for script, rest in COMMAND.findall(page.read_text("utf-8"))]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_real_flags_configs_and_studies(command):
    arguments = parse(shlex.split(command, comments=True))
    assert load_config(getattr(arguments, "config", ()), arguments.overrides).train.epochs > 0
    assert arguments.command != "ablate" or arguments.study == "study.yaml" or load_study(arguments.study).variants


def test_the_study_files_that_are_shown_load(tmp_path):
    files = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/research.md").read_text("utf-8"))
    assert [len(load_study(put(tmp_path / "study.yaml", text)).variants) for text in files] == [5, 3]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_reference_is_what_the_code_gives():
    for path, text in make_reference.pages().items():
        assert path.read_text("utf-8") == text, "Run `make docs`."
