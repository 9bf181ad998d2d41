import gzip
import io
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.datasets.helpers import SAVED_FORMS
from tflayers.datasets.text import files as text_files
from tflayers.datasets.text.files import lines_of, read_lines
from tflayers.datasets.text.label_files import read_label_ids, read_tags
from tflayers.datasets.text.literals import dicts_of_list
from tflayers.errors import Error


@given(
    st.lists(st.text("ab ü字\u2028\x85😀", max_size=4).map("line{}.".format)),
    st.sampled_from(sorted(SAVED_FORMS.keys() - {"gzip-bom"})),
)
def test_every_saved_form_has_the_same_lines(lines, form):
    file = io.BufferedReader(io.BytesIO(SAVED_FORMS[form]("".join(f"{line}\n" for line in ["first line", *lines]))))
    assert [line for _, line in lines_of(file, "f") if line.strip()] == ["first line", *lines]


def test_the_marks_of_joined_files_are_dropped(write):
    assert list(read_lines(write("f", "a\n".encode("utf-8-sig") * 2 + b"\x1a"))) == [(1, "a"), (2, "a")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ok\nschön\n".encode("cp1252"), "f, line 2: the byte 0xf6 in column 4 is not UTF-8"),
        (b"some text\nab\0c", "f, line 2: the byte 0x00"),
        ("a\nb".encode("utf-16")[:-1], "f: the UTF-16 text is damaged"),
        (gzip.compress(b"abc\n" * 99, mtime=0)[:-9], "f: the gzip file is truncated"),
        (b"ok\n" + b"x" * 99, "f, line 2: the line has more than 50 characters"),
    ],
)
def test_what_is_no_text_is_named(write, monkeypatch, content, message):
    monkeypatch.setattr(text_files, "MAX_LINE", 50)
    with pytest.raises(Error, match=message):
        list(read_lines(write("f", content)))


@given(
    st.lists(st.dictionaries(st.text("a{'", max_size=2), st.text("{}[],#'\"\\\n é", max_size=6) | st.just({"a": [1]}))),
    st.sampled_from(
        [repr, json.dumps, lambda entries: "# {\n[\n" + "".join(f"{one},  # it's }}\n" for one in entries) + "]"]
    ),
)
def test_a_list_is_parsed_entry_by_entry(entries, spell):
    assert [entry for _, entry in dicts_of_list(spell(entries), "f")] == entries


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[\n{'a': 1},\n{'a': print(1)},\n]", "line 3: .* only strings, numbers"),
        ("[\n{'a': 1},\n{'a':\n 1 2},\n]", "line 4: this is neither JSON nor"),
        ("[\n{'a': 1},\n{'a': 1\n]", "line 3: this entry is never closed"),
        ("[\n{'a': 1},\n'stray',\n{'a': 1}]", "line 3: .*stray"),
        ("[\n{'a': 1},\n", "line 3: .* a comma or bracket is missing"),
        ("[{'a': " + "[" * 10**5 + "]" * 10**5 + "}]", "line 1: this is neither"),
    ],
    ids=range(6),
)
def test_a_bad_entry_names_its_line(text, message):
    with pytest.raises(Error, match=f"f, {message}"):
        list(dicts_of_list(text, "f"))


@pytest.mark.parametrize(
    "text",
    [
        "{\n'[END]': 0,\n'#': 1,\n'ü': 2,\n}\n",
        '{"[END]": 0, "#": 1, "ü": 2}\n',
        "['[END]', '#', 'ü']\n",
        "ü\t2\n[END] 0\n# 1\n",
    ],
)
def test_the_forms_of_a_vocabulary(save, text):
    assert read_label_ids(save("v", text)) == {"[END]": 0, "#": 1, "ü": 2}


@pytest.mark.parametrize("form", sorted(SAVED_FORMS.keys() - {"blank-lines"}))
def test_one_label_a_line(write, form):
    assert read_label_ids(write("v", SAVED_FORMS[form]("[END]\n#\nü\n"))) == {"[END]": 0, "#": 1, "ü": 2}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v", "a\nb\na\n", "v, line 3: the label 'a' is listed twice"),
        ("v", "a 0\nb\n", "v, line 2: each line must hold a label and its index"),
        ("v", "the 900\nof 70\n", "If these numbers are counts"),
        ("v", "{'a': 1000000000}", "numbered from 0"),
        ("v", "\n", "a vocabulary is a dict"),
        ("v.pkl", pickle.dumps({"a": print}), "refers to 'builtins.print', and could run code"),
    ],
)
def test_bad_vocabularies(write, name, content, message):
    with pytest.raises(Error, match=message):
        read_label_ids(write(name, content))


def test_tags(save):
    assert read_tags(save("tags", "first tag \nsecond\n")) == ["first tag", "second"]
