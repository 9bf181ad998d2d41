"""Whisper: an encoder on 30 s of log-mel features, and a decoder whose first labels say the language and the task."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal, TypeAlias

from tflayers.config.network_source import Code
from tflayers.datasets.text.languages import language_code, languages_among
from tflayers.errors import Error, located
from tflayers.options import Count, Limit, Options, PositiveInt, Rate, from_mapping, option
from tflayers.pretrained.config_text import fill
from tflayers.pretrained.family import (
    ActivationName,
    Family,
    LayerCount,
    check_architecture,
    start_and_end,
    transformer_activation,
)
from tflayers.pretrained.model_files import ModelFiles
from tflayers.pretrained.tensors import Stored, conv, linear, norm
from tflayers.pretrained.tokenizer import tokenizer_of, written

_LEAST_MULTILINGUAL = 51865  # labels
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj"}

_Zero: TypeAlias = Annotated[float, Limit("0", lambda x: x == 0)]

_MULTILINGUAL = """
languages = $languages


def set_prompt(language, translate=False):
    # The decoder's first labels are the language, the task, and "no timestamps". None detects the language.
    rest = [$translation if translate else $transcription, $no_timestamps]
    extern_data["prompt"]["default"] = [languages[language] if language else -1, *rest]
"""
_PREFIX = """\
    vocab["seq_prefix"] = [languages[language or $usual], *rest]
"""
_FIRST_PROMPT = """

set_prompt($language, translate=$translate)
"""
_DATA = """\
start, end = $start, $end
suppress = $suppress

audio = $audio
vocab = $vocab
extern_data = $extern_data
"""
_NETWORK = """

def dataset(path, **options):
    return {"class": "AudioDataset", "path": path, "audio": audio, "targets": vocab, **options}


# One step of the decoder, up to the scores of the next label.
step = $step
search = $search
# For `transcribe`: when each label is said, how sure it is, and whether anyone speaks.
details = $details
network = $network
"""
_TRAINING = """
max_seqs = 4  # Each recording is padded to the whole window.
batch_size = None
learning_rate = 1e-5
"""
_DETECTION = """
# Outside search, the decoder first takes one step alone, and the transcript gets the language that this step finds.
detect = $detect
network["language"] = $language
network["decoder"]["unit"] |= $labels
"""


class _Generation(Options):
    """The options of generation_config.json that belong to the model, and not to one way of searching."""

    suppress_tokens: tuple[Count, ...] | None = option("Never chosen.", default=None)
    begin_suppress_tokens: tuple[Count, ...] | None = option("Never chosen first.", default=None)
    alignment_heads: tuple[tuple[Count, Count], ...] | None = option("Those that follow the speech.", default=None)
    is_multilingual: bool | None = option("By default, the number of labels tells.", default=None)
    language: str | None = option("That of a model that was fine-tuned on one.", default=None)
    task: Literal["transcribe", "translate"] | None = option("Likewise.", default=None)
    forced_decoder_ids: tuple[tuple[Count, Count | None], ...] | None = option(
        "An older way to say both.", default=None
    )
    lang_to_id: Mapping[str, Count] | None = option("Serves if there is no tokenizer.", default=None)
    task_to_id: Mapping[str, Count] | None = option("Likewise.", default=None)
    no_timestamps_token_id: Count | None = option("Likewise.", default=None)

    def special_labels(self) -> dict[str, int]:
        named = {**(self.task_to_id or {}), "notimestamps": self.no_timestamps_token_id}
        return {**(self.lang_to_id or {}), **{f"<|{name}|>": one for name, one in named.items() if one is not None}}


class _Features(Options):
    sampling_rate: PositiveInt = option("In Hz.", default=16000)
    n_fft: PositiveInt = option("The samples in a frame.", default=400)
    hop_length: PositiveInt = option("The samples between frames.", default=160)
    padding_value: _Zero = option("What follows a short recording.", default=0.0)
    dither: _Zero = option("Noise on the samples.", default=0.0)


class Whisper(Family):
    tensor_prefixes = ("model.",)
    fixed = MappingProxyType({"scale_embedding": (False,)})
    # Those of masking and dropout in training, of other heads, and of transformers' own search.
    ignored = """
        apply_spec_augment mask_time_prob mask_time_length mask_time_min_masks mask_feature_prob mask_feature_length
        mask_feature_min_masks encoder_layerdrop decoder_layerdrop activation_dropout init_std use_weighted_layer_sum
        classifier_proj_size median_filter_width num_hidden_layers forced_decoder_ids
    """.split()

    architectures: tuple[str, ...] | None = option("Tells the head.", default=None)
    vocab_size: PositiveInt = option("The labels.", default=51865)
    decoder_start_token_id: Count | None = option("Serves if the tokenizer does not say.", default=50257)
    eos_token_id: Count | tuple[Count, ...] | None = option("Likewise.", default=50256)
    tie_word_embeddings: bool = option("Whether the output's weights are the embedding.", default=True)
    num_mel_bins: PositiveInt = option("The features.", default=80)
    d_model: PositiveInt = option("The width of the encoder and the decoder.", default=384)
    activation_function: ActivationName = option("Their activation.", default="gelu")
    dropout: Rate = option("Their dropout.", default=0.0)
    attention_dropout: Rate = option("That on their attention weights.", default=0.0)
    encoder_layers: LayerCount = option("The encoder's blocks.", default=4)
    encoder_attention_heads: PositiveInt = option("Its heads.", default=6)
    encoder_ffn_dim: PositiveInt = option("Its inner width.", default=1536)
    max_source_positions: PositiveInt = option("Its frames.", default=1500)
    decoder_layers: LayerCount = option("The decoder's blocks.", default=4)
    decoder_attention_heads: PositiveInt = option("Its heads.", default=6)
    decoder_ffn_dim: PositiveInt = option("Its inner width.", default=1536)
    max_target_positions: PositiveInt = option("Its most steps.", default=448)

    def write(self, files: ModelFiles, folder: str) -> str:
        check_architecture(self.architectures, ("ForConditionalGeneration", "Model"))
        given = files.json("generation_config.json", optional=True) or files.json("config.json")
        with located("generation_config.json"):
            generation = _known(_Generation, given)
        with located("the feature extractor"):
            features = _known(_Features, files.feature_extractor() or {})
        labels, vocab = generation.special_labels(), None
        if (tokenizer := tokenizer_of(files)) is not None:
            labels |= _special_labels(tokenizer)
            vocab = written(tokenizer, folder) | {"seq_postfix": Code("[end]")}
        if (is_multilingual := generation.is_multilingual) is None:
            is_multilingual = bool(generation.lang_to_id) or self.vocab_size >= _LEAST_MULTILINGUAL
        languages = languages_among(labels) if is_multilingual else {}
        classes = {"vocab": Code("vocab"), "dim": self.vocab_size, "sparse": True}
        extern_data: dict[str, Any] = {"data": {"dim": 1}, "classes": classes}
        if languages:
            extern_data["prompt"] = {"shape": (3,), "dtype": "int32"}
        elif "<|notimestamps|>" in labels:
            extern_data["prompt"] = {"shape": (1,), "dtype": "int32", "default": [labels["<|notimestamps|>"]]}
            vocab = vocab and vocab | {"seq_prefix": extern_data["prompt"]["default"]}
        start = labels.get("<|startoftranscript|>", self.decoder_start_token_id)
        start, end = start_and_end(start, labels.get("<|endoftext|>", self.eos_token_id), self.vocab_size)
        data = fill(
            _DATA,
            start=start,
            end=end,
            suppress=self._among_labels(generation.suppress_tokens),
            audio={"features": "raw", "sample_rate": features.sampling_rate, "peak_normalization": False},
            vocab=vocab,
            extern_data=extern_data,
        )
        decoder = {"class": "rec", "from": [], "name_scope": "decoder", "unit": Code("step | search | details")}
        network = self._encoder(features)
        network["decoder"] = decoder | {"target": "classes", "max_seq_len": self.max_target_positions - 1}
        layers = fill(
            _NETWORK,
            step=self._step(generation, bool(languages), "prompt" in extern_data),
            search=_search("layer:label" if languages else "classes"),
            details=_details(labels.get("<|nospeech|>", labels.get("<|nocaptions|>"))),
            network=network | {"output": {"class": "decide", "from": "decoder"}},
        )
        if languages:
            data += _multilingual_prompt(generation, labels, languages, vocab is not None)
            layers += self._detection()
        return data + layers + _TRAINING

    def _among_labels(self, tokens: tuple[int, ...] | None) -> list[int]:
        """A small model may keep the lists of a large one."""
        return [token for token in tokens or () if token < self.vocab_size]

    def _encoder(self, features: _Features) -> dict[str, Any]:
        mel = {"class": "log_mel", "from": "data", "n_out": self.num_mel_bins, "sampling_rate": features.sampling_rate}
        mel |= {"frame_size": features.n_fft, "frame_shift": features.hop_length, "padding": "reflect"}
        mel |= {"pad_to": 2 * self.max_source_positions * features.hop_length}
        window = {"n_out": self.d_model, "filter_size": (3,), "padding": 1, "activation": "gelu"}
        positions = {"class": "positional_embedding", "from": "conv2", "max_length": self.max_source_positions}
        return {
            "log_mel": mel | {"mel_scale": "slaney", "unit_area": True, "dynamic_range": 8},
            "features": {"class": "eval", "from": "log_mel", "eval": "source(0) / 4 + 1"},
            "conv1": {"class": "conv", "from": "features", **window},
            "conv2": {"class": "conv", "from": "conv1", **window, "strides": 2},
            "positions": positions | {"trainable": False},
            "encoder": self._blocks(self.encoder_layers, self.encoder_attention_heads, self.encoder_ffn_dim),
        }

    def _blocks(self, count: int, heads: int, inner: int) -> dict[str, Any]:
        spec = {"class": "transformer", "from": "positions", "n_out": self.d_model, "num_layers": count}
        spec |= {"num_heads": heads, "ff_dim": inner, **transformer_activation(self.activation_function)}
        return spec | {"key_bias": False, "dropout": self.dropout, "attention_dropout": self.attention_dropout}

    def _step(self, generation: _Generation, is_multilingual: bool, has_prompt: bool) -> dict[str, Any]:
        count, heads = self.decoder_layers, self.decoder_attention_heads
        # A model that was made smaller may still list the heads of the larger one.
        aligning = list(generation.alignment_heads or ())
        if not aligning or any(block >= count or head >= heads for block, head in aligning):
            aligning = [(block, head) for block in range(count // 2, count) for head in range(heads)]
        blocks = self._blocks(count, heads, self.decoder_ffn_dim)
        logits = {"class": "linear", "from": "blocks", "n_out": self.vocab_size, "with_bias": False}
        logits |= {"use_transposed_weights": True} | ({"reuse_params": "embedding"} if self.tie_word_embeddings else {})
        allowed: dict[str, Any] = {"class": "constrain_labels", "from": "logits"}
        allowed |= {"prompt": "base:data:prompt"} if has_prompt else {}
        allowed |= {"prompt_choices": Code("list(languages.values())")} if is_multilingual else {}
        allowed |= {
            "suppress": Code("suppress"),
            "suppress_first": self._among_labels(generation.begin_suppress_tokens),
        }
        return {
            "embedding": {"class": "linear", "from": "prev:output", "n_out": self.d_model, "with_bias": False},
            "positions": {
                "class": "positional_embedding",
                "from": "embedding",
                "max_length": self.max_target_positions,
            },
            "blocks": blocks | {"causal": True, "memory": "base:encoder", "alignment_heads": aligning},
            "logits": logits,
            "allowed": allowed | {"max_repeats": 3, "end_label": Code("end"), "previous": "prev:output"},
        }

    def _detection(self) -> str:
        best: dict[str, Any] = {
            "class": "reduce",
            "from": "allowed",
            "mode": "argmax",
            "axes": "F",
            "initial_output": Code("start"),
        }
        best |= {"out_type": {"sparse": True, "dim": self.vocab_size, "shape": ()}}
        loop = {"class": "rec", "from": [], "name_scope": "decoder", "max_seq_len": 1, "back_prop": False}
        labels = {
            "language": {"class": "gather", "from": "base:language", "axis": "T", "position": 0},
            "is_first": {"class": "compare", "from": ":i", "value": 0},
            "label": {
                "class": "switch",
                "condition": "is_first",
                "true_from": "language",
                "false_from": "data:classes",
            },
        }
        return fill(_DETECTION, detect={"output": best}, language=loop | {"unit": Code("step | detect")}, labels=labels)

    def parameters(self, names: Collection[str]) -> dict[str, Stored]:
        found = conv("conv1", "encoder.conv1") | conv("conv2", "encoder.conv2")
        found["positions/W"] = Stored("encoder.embed_positions.weight")
        found["decoder/positions/W"] = Stored("decoder.embed_positions.weight")
        found["decoder/logits/W"] = Stored("proj_out.weight")
        embedding = "decoder.embed_tokens.weight"
        found["decoder/embedding/W"] = Stored(embedding if embedding in names else "proj_out.weight")
        stacks = ("encoder", "encoder", self.encoder_layers), ("decoder/blocks", "decoder", self.decoder_layers)
        for stack, side, count in stacks:
            found |= norm(f"{stack}/norm", f"{side}.layer_norm")
            for index in range(count):
                ours, theirs = f"{stack}/block{index + 1}", f"{side}.layers.{index}"
                for part, prefix, name in (("attention", "", "self_attn"), ("cross", "cross_", "encoder_attn")):
                    found |= norm(f"{ours}/{part}_norm", f"{theirs}.{name}_layer_norm")
                    found |= linear(f"{ours}/{part}_out", f"{theirs}.{name}.out_proj")
                    for role, projection in _PROJECTIONS.items():
                        found |= linear(f"{ours}/{prefix}{role}", f"{theirs}.{name}.{projection}")
                found |= norm(f"{ours}/ff_norm", f"{theirs}.final_layer_norm")
                found |= linear(f"{ours}/ff_hidden", f"{theirs}.fc1") | linear(f"{ours}/ff_out", f"{theirs}.fc2")
        return found


def _known(cls: Any, given: Mapping[str, Any]) -> Any:
    return from_mapping(cls, {name: value for name, value in given.items() if name in cls.fields})


def _special_labels(tokenizer: dict[str, Any]) -> dict[str, int]:
    """Also changes the tokenizer, so that timestamps are no text, and a transcript starts with a space."""
    try:
        special = [token for token in tokenizer["added_tokens"] if re.fullmatch(r"<\|.+\|>", token["content"])]
        labels = {token["content"]: int(token["id"]) for token in special}
        tokenizer["pre_tokenizer"]["add_prefix_space"] = True
    except (KeyError, TypeError, ValueError):
        raise Error("the tokenizer is not Whisper's: it needs 'added_tokens' and a 'pre_tokenizer'") from None
    for token in special:
        token["special"] = True
    return labels


def _label(labels: Mapping[str, int], name: str) -> int:
    if (label := labels.get(f"<|{name}|>")) is None:
        raise Error(f"it has languages, but neither a tokenizer nor generation_config.json gives the token <|{name}|>")
    return label


def _multilingual_prompt(
    generation: _Generation, labels: Mapping[str, int], languages: Mapping[str, int], has_vocab: bool
) -> str:
    forced, translation = dict(generation.forced_decoder_ids or ()), _label(labels, "translate")
    language = next((code for code, label in languages.items() if label == forced.get(1)), None)
    with located("generation_config.json"):
        language = language_code(generation.language.strip("<|>"), languages) if generation.language else language
    return fill(
        _MULTILINGUAL + (_PREFIX if has_vocab else "") + _FIRST_PROMPT,
        language=language,
        translate=generation.task == "translate" if generation.task else forced.get(2) == translation,
        languages=languages,
        usual=next(iter(languages)),
        translation=translation,
        transcription=_label(labels, "transcribe"),
        no_timestamps=_label(labels, "notimestamps"),
    )


def _search(target: str) -> dict[str, Any]:
    choice = {"class": "choice", "from": "allowed", "input_type": "logits", "beam_size": 1, "target": target}
    return {
        "probs": {"class": "activation", "from": "logits", "activation": "softmax", "loss": "ce", "target": target},
        "output": choice | {"initial_output": Code("start")},
        "end": {"class": "compare", "from": "output", "value": Code("end")},
    }


def _details(no_speech: int | None) -> dict[str, Any]:
    pick = {"class": "gather", "from": "probs", "axis": "F"}
    layers: dict[str, dict[str, Any]] = {"alignment": {"class": "copy", "from": "blocks/alignment"}}
    layers |= {"confidence": pick | {"position": "output"}}
    layers |= {} if no_speech is None else {"no_speech": pick | {"position": no_speech}}
    return {name: spec | {"is_output_layer": True} for name, spec in layers.items()}
