import re
from html import unescape

import pytest

import optablate_lite as oa
from optablate_lite.data.ioi import WORDS
from optablate_lite.viz import report_page


@pytest.fixture(scope="module")
def reports(model, task, small_budget, facts_of, documents, tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")
    examples = [(word, "Mary" if i % 2 else "John") for i, word in enumerate(WORDS["names"][:60])]
    for name, job, *arguments in [
        ("ablate", oa.ablate, task, "a0.h1,m1,m0+m1"),
        ("circuit", oa.find_circuit, task, "cf", "20,40"),
        ("trace", oa.trace, facts_of(model), "attn", "last", "1,3"),
        ("lens", oa.fit_lens, documents, None, "1,2"),
        ("faithfulness", oa.lens_faithfulness, documents, root / "lens"),
        ("elicit", oa.elicit, examples, root / "lens"),
    ]:
        job(model, *arguments, budget=small_budget, out=root / name)
    return root


@pytest.mark.parametrize("name", ["ablate", "circuit", "trace", "lens", "faithfulness", "elicit"])
def test_a_run_has_one_offline_page_of_its_figures_explorer_and_settings(reports, name):
    page, manifest = (reports / name / "report.html").read_text(), oa.load_run(reports / name).manifest
    assert '<img src="data:image/png' in page
    assert page.count("<iframe") == (2 if name == "faithfulness" else 1)
    assert manifest["command"] in unescape(page)
    assert manifest["model"]["fingerprint"] in page
    assert not re.search(r"https?:|src=\"(?!data:)", page)
    assert all((reports / name / link).exists() for link in re.findall(r'<a href="(.*?)"', page))


def test_a_lost_report_comes_back_with_the_same_command(reports, model, task, small_budget):
    before = (path := reports / "circuit" / "report.html").read_bytes()
    path.unlink()
    oa.find_circuit(model, task, "cf", "20,40", budget=small_budget, out=path.parent)
    assert path.read_bytes() == before


def test_text_stays_text():
    nasty = "</pre><script>$title</script>"
    page = report_page(nasty, nasty, nasty, {}, [], [nasty], nasty)
    assert "<script>" not in page
    assert unescape(page).count(nasty) == 7
