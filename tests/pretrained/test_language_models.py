"""GPT-2 and the Llama family give the scores of transformers, in `eval` and in a search."""

import json

import numpy as np
import pytest

import tflayers
from tests.pretrained.reference import imported, randomised, tokenizer_json
from tflayers.cli.main import main
from tflayers.config.settings.decoding import DecodingOptions
from tflayers.datasets import Vocabulary
from tflayers.datasets.text.spelling import Spelling
from tflayers.decoding import BeamSearch, CtcBeamSearch, CtcGreedy, Scorer
from tflayers.inference.fusion import weighted_scorers
from tflayers.inference.neural_lm import LanguageModel

START, END, CLASSES = 1, 0, 280  # more classes than the tokenizer has tokens
ENDS = {"vocab_size": CLASSES, "bos_token_id": START, "eos_token_id": END}
GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 40}
LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA |= {"num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}


def small_model(name, options):
    import transformers

    kind = getattr(transformers, name)
    return randomised(kind(kind.config_class(**ENDS | options)))


def log_probs(model, labels):
    import torch

    with torch.no_grad():
        return model(torch.tensor([[START, *labels[:-1]]])).logits[0].log_softmax(-1).numpy()


def total(model, labels):
    return float(log_probs(model, labels)[np.arange(len(labels)), labels].sum())


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    model = small_model("GPT2LMHeadModel", GPT2)
    folder = imported(model, tmp_path_factory.mktemp("gpt2"), {"tokenizer.json": tokenizer_json()})
    return model, folder, Vocabulary.create_vocab(tokenizer_file=f"{folder}/tokenizer.json", seq_postfix=[END])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GPT2LMHeadModel", GPT2 | {"tie_word_embeddings": False, "n_inner": 20, "activation_function": "relu"}),
        ("LlamaForCausalLM", LLAMA | {"rope_parameters": LLAMA3, "head_dim": 12, "tie_word_embeddings": True}),
        ("LlamaForCausalLM", LLAMA | {"rope_parameters": LINEAR, "mlp_bias": True, "num_hidden_layers": 1}),
        ("MistralForCausalLM", LLAMA | {"sliding_window": None, "num_hidden_layers": 1}),
        ("Qwen2ForCausalLM", LLAMA | {"num_hidden_layers": 1}),
    ],
)
def test_a_ragged_batch_gives_the_results_of_transformers(tmp_path, name, options):
    model = small_model(name, options)
    net = tflayers.load(imported(model, tmp_path, {"tokenizer.json": tokenizer_json()}))
    texts = [np.random.default_rng(length).integers(CLASSES, size=length).tolist() for length in (7, 1, 30)]
    for text, found in zip(texts, net.run([{"data": text} for text in texts]), strict=True):
        np.testing.assert_allclose(found["output"], log_probs(model, text), atol=1e-4)


def test_eval_scores_a_text(gpt2, tmp_path, capsys):
    model, folder, vocab = gpt2
    lines = ["the cat", "a café <|end|> sat"]
    (text := tmp_path / "text.txt").write_text("\n".join(lines), encoding="utf-8")
    assert main(["eval", folder, "--dataset", str(text), "--json"]) == 0
    texts = list(map(vocab.get_seq, lines))
    wanted = -sum(total(model, one) for one in texts) / sum(map(len, texts))
    assert json.loads(capsys.readouterr().out)[f"{text}_score"] == pytest.approx(wanted, abs=1e-4)
    assert main(["eval", folder, "--dataset", "absent.txt"]) == 2
    assert "there is no dataset, file or folder 'absent.txt'" in capsys.readouterr().err


def test_greedy_steps_give_the_tokens_of_transformers(gpt2):
    import torch

    model, folder, vocab = gpt2
    scorer = LanguageModel(folder).scorer(vocab.spelling, vocab.num_labels, END)
    ((found,),) = BeamSearch(beam_size=1, end_label=None, max_steps=8).decode([{}], [(scorer, 1)])
    unlisted = list(range(vocab.num_labels, CLASSES))
    wanted = model.generate(torch.tensor([[START]]), max_new_tokens=8, do_sample=False, suppress_tokens=unlisted)
    assert found.labels == wanted[0, 1:].tolist()


class Table(Scorer):
    """An attention decoder that gives one row for each step."""

    def __init__(self, rows):
        self.rows = rows

    def initial_state(self, seqs):
        return np.zeros(len(seqs), int)

    def step(self, state, labels):
        return self.rows[state], state + 1


def test_a_search_with_other_units_is_rescored_by_its_text(gpt2):
    model, folder, vocab = gpt2
    spelling = Spelling.of_names(["<pad>", "|", "A", "C", "T"])
    frames = np.log(np.random.default_rng(0).dirichlet(np.ones(5), 6))
    scorers = weighted_scorers(DecodingOptions(lm=folder, lm_weight=0.7), spelling, 5, 0)
    searches = [
        (CtcBeamSearch(), [], lambda one: 1),
        (CtcGreedy(), [], lambda one: 1),
        (BeamSearch(end_label=0, max_steps=6), [(Table(frames), 1)], lambda one: len(one.labels) + (not one.cut_off)),
    ]
    for decoder, own, steps in searches:
        (plain,), (found,) = (decoder.decode([{"log_probs": frames, "blank": 0}], own + one) for one in ([], scorers))
        tokens = [vocab.get_seq(" ".join(spelling.text(one.labels).lower().split())) for one in plain]
        lm = [total(model, text) / steps(one) for text, one in zip(tokens, plain, strict=True)]
        wanted = {tuple(one.labels): (one.score + 0.7 * own, own) for one, own in zip(plain, lm, strict=True)}
        assert [tuple(one.labels) for one in found] == sorted(wanted, key=lambda labels: -wanted[labels][0])
        for one in found:
            assert (one.score, one.scores[-1]) == pytest.approx(wanted[tuple(one.labels)], abs=1e-3)
        assert len(plain) == 1 or [one.labels for one in plain] != [one.labels for one in found]


def test_a_saved_copy_keeps_the_tokenizer_and_the_tied_weights(gpt2, tmp_path):
    tflayers.load(gpt2[1]).save(tmp_path / "copy")
    copy = LanguageModel(str(tmp_path / "copy")).chosen
    assert copy.data.spellings["data"].vocabulary.get_seq("the cat") == gpt2[2].get_seq("the cat")
    assert "output/W" not in copy.config.plan.params
