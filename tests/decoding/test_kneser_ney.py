import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tflayers.cli.main import main
from tflayers.decoding import TextScorers, read_arpa
from tflayers.decoding.kneser_ney import KneserNey


def probability(lm, history, word):
    context = lm.start
    for before in history:
        context = lm.score(context, lm.words.index(before.encode()))[1]
    return math.exp(lm.score(context, lm.words.index(word.encode()))[0])


def textbook(sentences, order, history, word):
    padded = [("<s>", *sentence, "</s>") for sentence in sentences]
    seen = Counter(one[at : at + n] for one in padded for n in range(1, order + 1) for at in range(len(one) - n + 1))
    before = Counter(ngram[1:] for ngram in seen)
    counts = {
        key: seen[key] if len(key) == order or key[0] == "<s>" else before[key] for key in seen if key != ("<s>",)
    }
    result, history = 1 / (len({*"".join(sentences)}) + 2), ("<s>", *history)
    for n in range(1, min(order, len(history) + 1) + 1):
        n1, n2, n3, n4 = (sum(len(key) == n and count == k for key, count in counts.items()) for k in (1, 2, 3, 4))
        discounts = [0]
        if n1 and n2 and n3 and n4:
            y = n1 / (n1 + 2 * n2)
            discounts = [1 - 2 * y * n2 / n1, 2 - 3 * y * n3 / n2, 3 - 4 * y * n4 / n3]
        discounts = [0, *(discounts if min(discounts) > 0 else [0.5, 1, 1.5])]
        if after := {key[-1]: count for key, count in counts.items() if key[:-1] == history[len(history) - n + 1 :]}:
            own, freed = after.get(word, 0), sum(discounts[min(count, 3)] for count in after.values())
            result = (own - discounts[min(own, 3)] + freed * result) / sum(after.values())
    return result


@settings(max_examples=40)
@given(st.lists(st.text("abcde", min_size=1, max_size=9), min_size=1, max_size=30), st.integers(1, 5), st.data())
def test_the_estimate_is_the_textbooks_and_sums_to_one(tmp_path_factory, sentences, order, data):
    KneserNey(sentences, order).write(path := str(tmp_path_factory.getbasetemp() / "estimated.arpa"))
    lm, letters = read_arpa(path), sorted({*"".join(sentences)})
    history, words = data.draw(st.text(letters, max_size=4)), [*letters, "</s>", "<unk>"]
    found = [probability(lm, history, word) for word in words]
    assert sum(found) == pytest.approx(1, abs=1e-4)
    assert found == pytest.approx([textbook(sentences, order, history, word) for word in words], rel=1e-4)


@pytest.mark.parametrize(
    ("units", "name", "kind"), [("words", "lm.arpa", "words"), ("characters", "c.arpa.gz", "labels")]
)
def test_the_command_writes_a_model_for_a_search(tmp_path, capsys, units, name, kind):
    (text := tmp_path / "text.txt").write_text("go on\r\n\r\ngo  no\nno go on\n")
    assert main(["lm", str(text), "-o", str(tmp_path / name), "--order", "2", "--units", units]) == 0
    assert f"Wrote {6 if units == 'words' else 7} 1-grams" in capsys.readouterr().out
    assert TextScorers([*"gno "], 5, -1, lm=read_arpa(tmp_path / name)).lm_units == kind


def test_marks_in_the_text_are_not_counted_as_words(tmp_path):
    KneserNey([["<s>", "a", "<UNK>", "</s>"], []], 2).write(str(tmp_path / "marked"))
    KneserNey([["a", "<unk>"]], 2).write(str(tmp_path / "plain"))
    assert (tmp_path / "marked").read_text() == (tmp_path / "plain").read_text()


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("a", ["-o", "text.txt"], "must end in .arpa"),
        ("a", ["-o", "lm.arpa", "--order", "0"], "--order must be from 1"),
        ("<s> </s>", ["-o", "lm.arpa"], "no text"),
    ],
)
def test_the_command_refuses(tmp_path, monkeypatch, capsys, text, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(text)
    assert main(["lm", "text.txt", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]
