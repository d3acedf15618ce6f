"""The layout of a check's HTML page, as far as it can be tested without a browser."""

import html
import re

import pytest

from trtquant.accuracy.result import CheckResult
from trtquant.accuracy.result_rows import BlockCheck, LayerCheck, OutputCheck
from trtquant.manifest.report import PlanReport

NAME = "single_transformer_blocks.12.attn.to_q"
MARKUP = "</title><img src=x>"


def page_of(tmp_path, name=NAME, error=2e-7):
    block = {"name": name, "calls": 2, "limit": None, "noise": None}
    CheckResult(
        model=name,
        target="sm120",
        ran_on="simulator",
        reference="eager",
        limits={},
        outputs=(OutputCheck(name=name, sample="usual", shape=(2,), passed=True, relative_l2=0.25),),
        layers=(LayerCheck(name=name, format="fp8", bytes=1, limit=0.015, passed=True, relative_l2=error),),
        blocks=(BlockCheck(**block, result=name, problem=name, passed=False),),
        plans=(PlanReport(("other",), 1, 1, 1, True), PlanReport((name,), 3_000_000, 0, 7, False)),
        failures=(f"Block {name}: relative_l2 is 0.125.",),
        notes=(name,),
    ).save_html(tmp_path / "page.html")
    return (tmp_path / "page.html").read_text()


def texts(tag, page):
    found = re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", page, re.S)
    return [html.unescape(re.sub("<[^>]*>", "", text)) for text in found]


def test_it_names_the_model_and_names_stay_text(tmp_path):
    page = page_of(tmp_path, MARKUP)
    assert (texts("h1", page), texts("title", page)[0]) == (
        [f"{MARKUP}: Failed"],
        f"{MARKUP}: Failed (trtquant check)",
    )
    assert "<img" not in page


def test_names_break_only_after_dots_and_numbers_never(tmp_path):
    page = page_of(tmp_path)
    assert '<td class="name">single_transformer_blocks.12.<wbr>attn.<wbr>to_q</td>' in page
    assert "is 0.125." in page
    assert not re.search("anywhere|break-all", page)
    assert re.findall(r"([^{}\n]*)\{[^}]*overflow-wrap", page) == ["h1, p, li "]


@pytest.mark.parametrize("error", [0, 1e-12, 2e-7, 3e-5, 0.004, 50])
def test_the_labels_of_an_axis_stay_in_its_column(tmp_path, error):
    ticks = re.findall(
        r'<text x="([\d.]+)%"[^>]*text-anchor="(\w+)"', page_of(tmp_path, error=error).split("<h2>Layers")[1]
    )
    assert (ticks[0], ticks[-1]) == (("0.00", "start"), ("100.00", "end"))
    assert 3 <= len(ticks) <= 5


def test_a_block_has_a_row_that_points_to_its_plan(tmp_path):
    blocks, plans = (texts("td", page_of(tmp_path).split("<h2>")[i]) for i in (4, 5))
    assert (blocks[:2], blocks[-2:]) == ([NAME, "- FAILED"], ["2", "2"])
    assert plans[-8:-2] == ["2", NAME, "cached", "3.0 MB", "0.0 MB", "7"]
