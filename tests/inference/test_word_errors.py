import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.inference.transcription import tones
from tflayers import Error
from tflayers.cli.main import main
from tflayers.metrics import edit_alignment, edit_counts
from tflayers.reporting.report.errors_section import errors_section
from tflayers.reporting.word_errors import AlignedUtterance, WordErrors, errors_path, stored_errors

SAMPLE = Path(__file__).parents[1] / "samples" / "errors_v1" / "net"
WORDS = st.lists(st.sampled_from(["a", "b", "c", ""]), max_size=12)


@given(WORDS, WORDS)
def test_an_alignment_keeps_both_sides_and_has_the_counted_edits(found, wanted):
    pairs = edit_alignment(found, wanted)
    assert [[pair[side] for pair in pairs if pair[side] is not None] for side in (0, 1)] == [wanted, found]
    assert AlignedUtterance("", pairs).counts == edit_counts(found, wanted)


def test_search_writes_the_errors_and_the_report_shows_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tones.write_model(tmp_path)
    assert main(["search", "config.py", "-o", "found.jsonl"]) == 0
    text = Path("found.jsonl.errors.txt").read_text()
    assert "50.00%: 1 substitutions, 1 deletions and 1 insertions in 6 words. 2 of 3 utterances" in text
    assert "Commonest deletions\n      1  a\n" in text
    assert "1 of 2 wrong\nREF: a c\nHYP: * c\n     D\n" in text
    assert main(["report", "config.py", "-o", "report.html"]) == 0
    assert "<del>a</del> c" in Path("report.html").read_text()
    assert main(["report", "config.py", "-o", "out/net.errors.dev.json"]) == 2


def test_users_text_stays_text():
    errors = WordErrors("<i>", "<u>", [AlignedUtterance("<b>\n", [("<s>", "<a>\x1b"), ("<q>", "<q>")])])
    page = "".join(errors_section(errors))
    assert all(f"&lt;{name}&gt;" in page and f"<{name}>" not in page for name in "iubsaq")
    assert "\x1b" not in errors.to_text()
    assert Path(errors_path("out/net", "../x")).parent == Path("out")


def test_the_stored_format(tmp_path):
    (errors,) = stored_errors(str(SAMPLE))
    assert (errors.dataset, errors.commonest("S")) == ("dev", [("M -> N", 2), ("A -> EIGHT", 1)])
    path = Path(shutil.copy(f"{SAMPLE}.errors.dev.json", tmp_path))
    for text, message in [('{"format_version": 2}', "newer"), ('{"format_version": 1}', "damaged"), ("", "damaged")]:
        path.write_text(text)
        with pytest.raises(Error, match=message):
            stored_errors(str(tmp_path / "net"))
