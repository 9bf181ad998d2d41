"""A manifest's quotes and times, and names whose accents are stored in two ways."""

import csv
import io
import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.datasets.helpers import tone
from tflayers.datasets import open_dataset
from tflayers.datasets.audio.corpus import entries
from tflayers.errors import Error

JOINED, APART = "r\u00e9sum\u00e9", "re\u0301sume\u0301"
SENTENCES = st.lists(st.text('ab,"', min_size=1, max_size=5), min_size=1, max_size=5)


@pytest.fixture(autouse=True)
def recording(write):
    write("a.wav", tone(20_000))  # 2.5 s


def transcripts(path):
    return [entry.text for entry in entries(path, with_text=True)]


def opened(path, **options):
    return open_dataset({"class": "AudioDataset", "path": path, "audio": {"features": "raw"}, **options})


@given(SENTENCES, st.sampled_from(['"Go on', 'he said "no"', '"No," I said', 'the end."']), st.sampled_from("\t|"))
def test_a_corpus_keeps_its_quotes(write, sentences, telling, delimiter):
    sentences = [*sentences, telling]
    assert transcripts(write("m", "".join(f"a.wav{delimiter}{one}\n" for one in sentences))) == sentences


@given(SENTENCES, st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), st.sampled_from("\t|,;"))
def test_a_csv_library_s_quotes_are_removed(write, sentences, quoting, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
        [("path", "sentence"), *(("a.wav", one) for one in sentences)]
    )
    assert transcripts(write("m", text.getvalue())) == sentences


@pytest.mark.parametrize(
    ("speaker", "cells", "expected"),
    [
        ("speaker", ['"a, b"', "c"], ["a, b", "c"]),  # Excel
        ("speaker", ['"a b"', "c"], ['"a b"', "c"]),
        ("speaker", ['"a, b"', "c, d"], ['"a, b"', "c, d"]),
        ("client_id", ['"a, b"', '"c"'], ['"a, b"', '"c"']),
    ],
)
def test_a_sentence_that_is_one_quotation(write, speaker, cells, expected):
    write("cv/clips/b.wav", tone(9))
    table = f"{speaker}\tpath\tsentence\tsegment\n" + "".join(f"x\tb.wav\t{cell}\t\n" for cell in cells)
    assert transcripts(write("cv/train.tsv", table)) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, 0.5) for name in "start_time BEGIN startTime begintime segment-start from_sec tmin".split()),
        *((name, 1.5) for name in "end stop End_Time endSec utt_end to dur_s".split()),
        ("Start (ms)", 500),
        ("chapter_start", "00:01.5"),
        ("start", "PT1S"),
        ("end_ms", 1500),
        ("duration", 1500),
        ("stop_sample", 12_000),
        ("end", "0:00:01,5"),
        ("timestamp", [0.0, 1.5]),
        ("segment", "1.0-2.5"),
    ],
)
def test_a_part_of_a_file_is_refused_by_name(write, name, value):
    table = write("m.tsv", f"file\t{name}\na.wav\t{value}\n")
    for path in (table, write("m.jsonl", json.dumps({"file": "a.wav", name: value}))):
        with pytest.raises(Error, match=rf"(?i){path}, line \d: '{name[:3]}.*Reading a part of a file is not"):
            opened(path)


@pytest.mark.parametrize(
    "columns",
    [
        {"offset": 0, "duration": 2.5},
        {"start_ms": "0.0", "end_ms": 2499},
        {"start": "00:00:00", "stop": 20_000},
        {"start": None, "end": -1},
        {"duration": 2},
        {"duration": 2.4},
        {"duration": 3.0},
        {"duration": "#DIV/0!"},
        {"gender": 1, "weekend": 1, "start_date": 2020, "timestamp": 1700000000, "from": "en", "segment": 3},
    ],
    ids=str,
)
def test_times_that_mean_the_whole_file(write, columns):
    assert len(opened(write("m.jsonl", json.dumps({"file": "a.wav", **columns})))[0]["data"]) == 20_000


def zipped(member, entry):
    with zipfile.ZipFile("c.zip", "w") as archive:
        archive.writestr("c.txt", repr([{"duration": 0.1, **entry}]))
        archive.writestr(f"c/{member}", tone(800))
    return open_dataset({"class": "OggZipDataset", "path": "c.zip", "audio": {"features": "raw"}})


def test_a_zip_refuses_an_offset():
    with pytest.raises(Error, match="line 1: 'offset' is '3'"):
        zipped("a.wav", {"file": "a.wav", "offset": 3})


@pytest.mark.parametrize(("stored", "listed"), [(JOINED, APART), (APART, JOINED)])
def test_accents_match_in_either_form(write, stored, listed):
    write(f"beside/{stored}.wav", tone(800)), write(f"beside/{listed}.txt", "one")
    write(f"listed/{stored}.wav", tone(800)), write("listed/all.trans.txt", f"{listed} two")
    manifest = write("listed/m.csv", f"{listed}.wav,three")
    assert [transcripts(path) for path in ("beside", "listed", manifest)] == [["one"], ["two"], ["three"]]
    assert len(zipped(f"{stored}.wav", {"file": f"{listed}.wav"})[0]["data"]) == 800
    assert len(opened(".", seq_list_filter_file=write("keep", f"a\nbeside/{listed}\n"))) == 2


def test_a_transcript_belongs_to_the_recording_of_its_own_case(write):
    for name in ("x.wav", "X.wav", "y.wav"):
        write(f"c/{name}", tone(9))
    write("c/x.txt", "small"), write("c/Y.TXT", "other")
    with pytest.raises(Error, match=r"X\.wav: there is no transcript"):
        transcripts("c")
    write("c/X.txt", "capital")
    assert transcripts("c") == ["capital", "small", "other"]
