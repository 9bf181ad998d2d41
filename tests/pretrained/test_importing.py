"""What importing accepts and refuses, whatever the family, and names on the hub."""

import ast
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import tflayers
from tests.pretrained.reference import saved, tokenizer_json
from tests.pretrained.test_wav2vec2 import side_files, small_model
from tflayers import Error
from tflayers.cli.main import main
from tflayers.config.settings.decoding import is_hub_name
from tflayers.datasets import Vocabulary
from tflayers.datasets.text.spelling import Spelling
from tflayers.pretrained.cache import model_path
from tflayers.pretrained.config_text import fill
from tflayers.pretrained.importing import import_model
from tflayers.runtime.checkpoint_reader import CheckpointReader


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return saved(small_model(num_hidden_layers=1), tmp_path_factory.mktemp("original"), side_files())


@pytest.fixture
def source(original, tmp_path, monkeypatch):
    """The working directory holds only the folder "source"."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(original, "source")
    return tmp_path / "source"


def change(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def refusal(*names, **options):
    with pytest.raises(Error) as caught:
        import_model(*names or ("source", "out"), **options)
    assert os.listdir() == ["source"]
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "bert"}, "the 'model_type' 'bert' is not supported. The families are"),
        ({"add_adapter": True}, "the option 'add_adapter' is True, which is not supported"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "the option 'auto_map'"),
        ({"novelty": 1}, "the option 'novelty' is unknown"),
        ({"hidden_act": "mish"}, "option 'hidden_act' must be one of"),
        ({"hidden_size": "16); import os"}, "option 'hidden_size' must be a whole number"),
        ({"architectures": ["Wav2Vec2ForXVector"]}, "the architecture 'Wav2Vec2ForXVector' is not supported"),
        ({"conv_kernel": [10]}, "must have one length"),
        ({"pad_token_id": 8}, "the blank is the 'pad_token_id' 8"),
        ({"num_hidden_layers": 2}, "the weights lack 16 of the tensors that config.json needs"),
        ({"intermediate_size": 25}, "the weights do not fit config.json"),
        ({"model_type": "llama", "rope_scaling": {"type": "yarn"}, "architectures": None}, "not 'yarn'"),
    ],
)
def test_what_cannot_be_imported_is_refused_by_name_and_leaves_nothing(source, options, message):
    if options.get("model_type") == "llama":
        (source / "config.json").write_text("{}")
        (source / "tokenizer.json").write_text("{}")
    change(source / "config.json", **options)
    assert message in refusal()


def test_files_that_are_missing_damaged_or_a_pickle(source):
    weights = source / "model.safetensors"
    save_file({name: one.astype("int8") for name, one in load_file(weights).items()}, weights)
    assert "has the type I8. Use a model that is not quantized" in refusal()
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "model.safetensors is damaged" in refusal()
    weights.rename(source / "pytorch_model.bin")
    assert "are a pickle" in refusal()
    (source / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    assert "must name a .safetensors file beside it" in refusal()
    (source / "config.json").write_text("{")
    assert "config.json is not valid JSON" in refusal()
    assert "source exists already" in refusal("source", "source")
    assert "there is no such folder" in refusal("./absent", "out")


def test_the_command_lists_unused_tensors_and_ignores_an_option_on_request(source, capsys):
    change(source / "config.json", novelty=1)
    assert main(["import", "source", "-o", "out", "--ignore-option", "novelty"]) == 0
    assert "does not use these tensors: 'wav2vec2.masked_spec_embed'." in capsys.readouterr().out
    with pytest.raises(Error, match="tflayers import source -o FOLDER"):
        tflayers.load("source")


def test_the_blank_is_the_one_that_the_tokenizer_drops(source):
    change(source / "config.json", pad_token_id=1)
    with pytest.warns(match="the blank is the tokenizer's pad token"):
        import_model("source", "out")
    assert '"blank_index": 0' in (source.parent / "out" / "config.py").read_text()


def test_shards_in_half_precision(source):
    tensors, places = load_file(source / "model.safetensors"), {}
    (source / "model.safetensors").unlink()
    for shard, dtype in enumerate((np.float16, ml_dtypes.bfloat16)):
        names = [name for name in tensors if name.endswith("bias") == shard]
        save_file({name: tensors[name].astype(dtype) for name in names}, source / f"part-{shard}.safetensors")
        places |= dict.fromkeys(names, f"part-{shard}.safetensors")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    import_model("source", "out")
    stored = CheckpointReader("out/weights")
    assert stored.read("output/W").tolist() == tensors["lm_head.weight"].astype(np.float16).T.tolist()
    assert stored.read("output/b").tolist() == tensors["lm_head.bias"].astype(ml_dtypes.bfloat16).tolist()


def test_preload_from_files_reads_safetensors(tmp_path):
    save_file({"kernel": np.float16([[1, 2], [3, 4]]), "output/b": np.float32([5, 6])}, tmp_path / "own.safetensors")
    entry = {"filename": str(tmp_path / "own.safetensors"), "var_name_mapping": {"output/W": "kernel"}}
    (tmp_path / "config.py").write_text(
        'extern_data = {"data": {"dim": 2}}\nnetwork = {"output": {"class": "linear", "from": "data", "n_out": 2}}\n'
        f'preload_from_files = {{"own": {entry!r}}}'
    )
    assert tflayers.load(tmp_path).run([np.ones((1, 2))])[0]["output"].tolist() == [[9, 12]]
    (tmp_path / "own.safetensors").unlink()
    with pytest.raises(Error, match=r"there is no file .*own\.safetensors"):
        tflayers.load(tmp_path)


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
        lambda inner: (
            st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.just("class"), inner)
        ),
    )
)
def test_a_value_gets_into_a_config_as_a_literal(value):
    (statement,) = ast.parse(fill("name = $value", value=value)).body
    assert ast.literal_eval(statement.value) == value


@pytest.fixture
def hub(source, monkeypatch):
    """A hub that has one model, and lists the files that it is asked for."""
    asked = []

    def download(name, revision, allow_patterns):
        asked.extend(allow_patterns)
        if name != "owner/model" and "model.safetensors" in allow_patterns:
            raise ConnectionError("the connection was reset")
        time.sleep(0.01)
        return str(source)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setenv("TFLAYERS_CACHE", str(source.parent / "cache"))
    return asked


def test_a_name_is_imported_once_and_then_needs_no_hub(hub):
    with ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(model_path, ["owner/model"] * 3))
    assert hub.count("model.safetensors") == 1
    hub.clear()
    assert model_path("owner/model") == folder and "output/W" in tflayers.load("owner/model").get_params()
    assert hub == []


def test_a_failed_download_leaves_no_folder(hub):
    assert "cannot be downloaded from the hub: the connection was reset" in refusal("owner/other", "out")


def test_a_mistyped_path_is_no_name_on_the_hub(source):
    assert all(map(is_hub_name, ["openai/whisper-tiny.en", "Qwen/Qwen2.5-0.5B"]))
    paths = ["source/modle", "modle", "runs/config.py", "lms/big.arpa.gz", "./a/b", "a/b/c", "a/b/", "runs/net.003"]
    assert list(filter(is_hub_name, paths)) == []


@pytest.mark.parametrize("pieces", [False, True])
def test_a_tokenizer_is_spelled_without_its_package_and_without_special_tokens(tmp_path, pieces):
    (file := tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer_json(pieces=pieces)))
    vocab = Vocabulary.create_vocab(tokenizer_file=file, seq_prefix=[1], seq_postfix=[0])
    spelling = Spelling.from_json(json.loads(json.dumps(vocab.spelling.to_json())))
    for text in ("the cat", "sat, café 猫\t!", "<|end|> is text"):
        labels = vocab.get_seq(text)
        assert (labels[0], labels[-1], labels.count(0)) == (1, 0, 1)
        assert spelling.text([*labels[:2], 1, 0, *labels[2:]]) == text
    file.write_text('{"a": 1}')
    with pytest.raises(Error, match=r"this is no tokenizer\.json"):
        Vocabulary.create_vocab(tokenizer_file=file)
