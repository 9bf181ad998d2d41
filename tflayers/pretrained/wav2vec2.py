"""wav2vec2 and HuBERT: convolutions on the samples, then a Transformer encoder, with a CTC head or none."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from types import MappingProxyType
from typing import Any, Literal

import numpy as np

from tflayers.compiler.build_plan import warn_all
from tflayers.config.network_source import Code
from tflayers.datasets.text.label_files import label_ids
from tflayers.datasets.text.spelling import space_among
from tflayers.errors import Error, located, show
from tflayers.options import Count, Positive, PositiveInt, Rate, convert_option, option
from tflayers.pretrained.config_text import fill, in_folder
from tflayers.pretrained.family import ActivationName, Family, LayerCount, check_architecture, transformer_activation
from tflayers.pretrained.model_files import ModelFiles
from tflayers.pretrained.tensors import Stored, conv, linear, norm
from tflayers.pretrained.tokenizer import named_token, warn_without_vocabulary
from tflayers.runtime.batch import Array

_VOCAB_FILE = "classes.vocab"
_SAMPLES_EPSILON, _CONV_EPSILON = 1e-7, 1e-5  # transformers has no options for them
_POSITIONS = "encoder.pos_conv_embed.conv"
_BLOCK = {"query": "attention.q_proj", "key": "attention.k_proj", "value": "attention.v_proj"}
_BLOCK |= {"attention_out": "attention.out_proj"}
_BLOCK |= {"ff_hidden": "feed_forward.intermediate_dense", "ff_out": "feed_forward.output_dense"}
_NO_EXTRACTOR = (
    "the model has no preprocessor_config.json, so it reads the samples as they are, at 16 kHz. If it was trained on "
    "normalised recordings, as most are, save its feature extractor beside it and import it again."
)

_CONFIG = """audio = $audio
vocab = $vocab
extern_data = $extern_data


def dataset(path, **options):
    return {"class": "AudioDataset", "path": path, "audio": audio, "targets": vocab, **options}


network = $network

batch_seconds = 40
batch_size_dev = $samples  # samples; the first convolution takes most of the memory
"""


class Wav2Vec2(Family):
    tensor_prefixes = ("wav2vec2.", "hubert.")
    fixed = MappingProxyType({"add_adapter": (False,), "adapter_attn_dim": (), "conv_pos_batch_norm": (False,)})
    # Those of pretraining, of masking and dropout in training, and of other heads.
    ignored = """
        apply_spec_augment mask_time_prob mask_time_length mask_time_min_masks mask_time_min_space mask_time_other
        mask_time_selection mask_feature_prob mask_feature_length mask_feature_min_masks mask_channel_prob
        mask_channel_length mask_channel_min_space mask_channel_other mask_channel_selection no_mask_channel_overlap
        no_mask_time_overlap layerdrop activation_dropout hidden_dropout_prob feat_extract_dropout feat_proj_dropout
        feat_quantizer_dropout final_dropout freeze_feat_extract_train ctc_loss_reduction ctc_zero_infinity
        num_codevectors_per_group num_codevector_groups contrastive_logits_temperature num_negatives codevector_dim
        proj_codevector_dim diversity_loss_weight use_weighted_layer_sum classifier_proj_size tdnn_dim tdnn_kernel
        tdnn_dilation xvector_output_dim adapter_kernel_size adapter_stride num_adapter_layers output_hidden_size
        num_feat_extract_layers
    """.split()

    architectures: tuple[str, ...] | None = option("Tells whether there is a CTC head.", default=None)
    vocab_size: PositiveInt | None = option("The outputs of that head.", default=32)
    pad_token_id: Count | None = option("The blank.", default=0)
    conv_dim: tuple[PositiveInt, ...] = option("The channels of each convolution.", default=(512,) * 7)
    conv_kernel: tuple[PositiveInt, ...] = option("Their sizes.", default=(10, 3, 3, 3, 3, 2, 2))
    conv_stride: tuple[PositiveInt, ...] = option("Their strides.", default=(5, 2, 2, 2, 2, 2, 2))
    conv_bias: bool = option("Whether they have a bias.", default=False)
    feat_extract_norm: Literal["group", "layer"] = option("After the first, or after each.", default="group")
    feat_extract_activation: Literal["gelu", "relu", "silu", "swish"] = option("After each.", default="gelu")
    feat_proj_layer_norm: bool = option("Whether the projection reads a norm.", default=True)
    num_conv_pos_embeddings: PositiveInt = option("The size of the convolution for positions.", default=128)
    num_conv_pos_embedding_groups: PositiveInt = option("Its groups.", default=16)
    hidden_size: PositiveInt = option("The encoder's width.", default=768)
    num_hidden_layers: LayerCount = option("Its blocks.", default=12)
    num_attention_heads: PositiveInt = option("Its heads.", default=12)
    intermediate_size: PositiveInt = option("Its inner width.", default=3072)
    hidden_act: ActivationName = option("Its activation.", default="gelu")
    do_stable_layer_norm: bool = option("Whether its norms come first.", default=False)
    layer_norm_eps: Positive = option("Their epsilon.", default=1e-5)
    hidden_dropout: Rate = option("Its dropout.", default=0.1)
    attention_dropout: Rate = option("That on its attention weights.", default=0.1)

    def write(self, files: ModelFiles, folder: str) -> str:
        check_architecture(self.architectures, ("ForCTC", "Model", "ForPreTraining"))
        if not 0 < len(self.conv_dim) == len(self.conv_kernel) == len(self.conv_stride) <= 64:
            raise Error("config.json: 'conv_dim', 'conv_kernel' and 'conv_stride' must have one length, from 1 to 64")
        rate, normalises = _preprocessing(files)
        audio = {"features": "raw", "sample_rate": rate, "peak_normalization": False}
        extern_data: dict[str, Any] = {"data": {"dim": 1}}
        network, vocab = self._encoder(normalises), None
        if any(name.endswith("ForCTC") for name in self.architectures or ()):
            if files.find("vocab.json"):
                vocab, blank = self._vocabulary(files, folder)
                extern_data["classes"] = {"vocab": Code("vocab")}
            else:
                warn_without_vocabulary("vocab.json")
                extern_data["classes"], blank = {"dim": self.vocab_size, "sparse": True}, self.pad_token_id or 0
            head = {"class": "linear", "from": "encoder", "activation": "log_softmax", "loss": "ctc"}
            network["output"] = head | {"loss_opts": {"blank_index": blank}}
        else:
            network["output"] = {"class": "copy", "from": "encoder"}
        return fill(_CONFIG, audio=audio, vocab=vocab, extern_data=extern_data, network=network, samples=5 * rate)

    def _encoder(self, normalises: bool) -> dict[str, Any]:
        layer_norm = {"class": "layer_norm", "epsilon": self.layer_norm_eps}
        width, groups = self.hidden_size, self.num_conv_pos_embedding_groups
        first: dict[str, Any] = {}
        if normalises:
            first["samples"] = {
                "class": "norm",
                "axes": "T",
                "scale": False,
                "bias": False,
                "epsilon": _SAMPLES_EPSILON,
            }
        first["features"] = {"class": "subnetwork", "subnetwork": _chained(self._convolutions(), "data")}
        first |= {"projection_norm": layer_norm} if self.feat_proj_layer_norm else {}
        first["projection"] = {"class": "linear", "n_out": width}
        first["positions"] = {"class": "conv", "n_out": width, "filter_size": (self.num_conv_pos_embeddings | 1,)}
        first["positions"] |= {"groups": groups, "padding": "same", "activation": self.feat_extract_activation}
        first["sum"] = {"class": "combine", "from": ["projection", "positions"], "kind": "add"}
        first |= {} if self.do_stable_layer_norm else {"sum_norm": layer_norm}
        encoder = {"class": "transformer", "n_out": width, "num_layers": self.num_hidden_layers}
        encoder |= {"num_heads": self.num_attention_heads, "ff_dim": self.intermediate_size}
        encoder |= transformer_activation(self.hidden_act)
        encoder |= {"norm_first": self.do_stable_layer_norm, "epsilon": self.layer_norm_eps}
        encoder |= {"dropout": self.hidden_dropout, "attention_dropout": self.attention_dropout}
        return _chained(first | {"encoder": encoder}, "data")

    def _convolutions(self) -> dict[str, Any]:
        layers: dict[str, Any] = {}
        activation = {"activation": self.feat_extract_activation}
        for number, (width, size, stride) in enumerate(
            zip(self.conv_dim, self.conv_kernel, self.conv_stride, strict=True), 1
        ):
            spec = {"class": "conv", "n_out": width, "filter_size": (size,), "strides": stride, "padding": "valid"}
            spec |= {"with_bias": self.conv_bias}
            if self.feat_extract_norm == "group" and number > 1:
                layers[f"conv{number}"] = spec | activation
                continue
            kind = {"class": "norm", "axes": "T"} if self.feat_extract_norm == "group" else {"class": "layer_norm"}
            layers |= {f"conv{number}": spec, f"norm{number}": kind | {"epsilon": _CONV_EPSILON}}
            layers[f"activation{number}"] = {"class": "activation", **activation}
        return layers | {"output": {"class": "copy"}}

    def _vocabulary(self, files: ModelFiles, folder: str) -> tuple[dict[str, Any], int]:
        """Its options, and the blank."""
        tokenizer, size = files.json("tokenizer_config.json", optional=True), self.vocab_size or 0
        if tokenizer.get("tokenizer_class") not in (None, "Wav2Vec2CTCTokenizer", "Wav2Vec2Tokenizer"):
            raise Error(f"the tokenizer {show(tokenizer['tokenizer_class'])} is not supported, only that of characters")
        with located("vocab.json"):
            listed = files.json("vocab.json") | files.json("added_tokens.json", optional=True)
            names = {index: name for name, index in label_ids(listed).items()}
        if (blank := self.pad_token_id or 0) >= size or blank not in names or size > 2**20:
            raise Error(f"the blank is the 'pad_token_id' {blank}, which is none of the {size:,} labels")
        labels = [names.get(index, f"<unused-{index}>") for index in range(size)]
        if (pad := named_token(tokenizer, "pad_token", "<pad>")) in labels and pad != labels[blank]:
            blank = labels.index(str(pad))  # transformers decodes with this one
            warn_all([f"the blank is the tokenizer's pad token, label {blank}, although 'pad_token_id' is another."])
        space = named_token(tokenizer, "word_delimiter_token", "|")
        unknown = named_token(tokenizer, "unk_token", "<unk>")
        if space in labels and space_among(labels) != space:
            labels = [" " if label == space else "<blank-space>" if label == " " else label for label in labels]
        if tokenizer.get("do_lower_case"):  # the labels are capitals, which that tokenizer writes in lower case
            labels = [one.lower() if len(one) == 1 and one.lower() not in listed else one for one in labels]
        with open(os.path.join(folder, _VOCAB_FILE), "w", encoding="utf-8") as file:
            json.dump({label: index for index, label in enumerate(labels)}, file, indent=0)
        unknown_label = unknown if unknown in labels else None
        return {
            "class": "CharacterTargets",
            "vocab_file": in_folder(_VOCAB_FILE),
            "unknown_label": unknown_label,
        }, blank

    def parameters(self, names: Collection[str]) -> dict[str, Stored]:
        found = norm("projection_norm", "feature_projection.layer_norm") | linear("output", "lm_head")
        found |= linear("projection", "feature_projection.projection")
        found |= norm("encoder/norm" if self.do_stable_layer_norm else "sum_norm", "encoder.layer_norm")
        for index in range(len(self.conv_dim)):
            theirs = f"feature_extractor.conv_layers.{index}"
            found |= conv(f"features/conv{index + 1}", f"{theirs}.conv")
            found |= norm(f"features/norm{index + 1}", f"{theirs}.layer_norm")
        parts = ("weight_g", "weight_v")
        if f"{_POSITIONS}.weight_g" not in names:
            parts = ("parametrizations.weight.original0", "parametrizations.weight.original1")
        found["positions/W"] = Stored(*(f"{_POSITIONS}.{part}" for part in parts), convert=_position_kernel)
        found["positions/bias"] = Stored(f"{_POSITIONS}.bias")
        for index in range(self.num_hidden_layers):
            ours, theirs = f"encoder/block{index + 1}", f"encoder.layers.{index}"
            found |= norm(f"{ours}/attention_norm", f"{theirs}.layer_norm")
            found |= norm(f"{ours}/ff_norm", f"{theirs}.final_layer_norm")
            for part, name in _BLOCK.items():
                found |= linear(f"{ours}/{part}", f"{theirs}.{name}")
        return found


def _preprocessing(files: ModelFiles) -> tuple[int, bool]:
    """The sample rate, and whether each recording is normalised."""
    if (given := files.feature_extractor()) is None:
        warn_all([_NO_EXTRACTOR])
        return 16000, False
    with located("the feature extractor"):
        convert_option("feature_size", given.get("feature_size", 1), Literal[1])
        rate = convert_option("sampling_rate", given.get("sampling_rate", 16000), PositiveInt)
        return rate, convert_option("do_normalize", given.get("do_normalize", True), bool)


def _chained(layers: dict[str, Any], source: str) -> dict[str, Any]:
    """Each layer reads the one before, unless it says otherwise."""
    sources = zip(layers.items(), [source, *layers], strict=False)
    return {name: {"class": spec["class"], "from": last, **spec} for (name, spec), last in sources}


def _position_kernel(length: Array, direction: Array) -> Array:
    """Folds the weight norm. A kernel of even size reads one frame more before than after, so a zero makes it odd."""
    kernel = direction * (length / np.sqrt(np.square(direction).sum((0, 1), np.float64, keepdims=True))).astype("f")
    return np.pad(kernel.T, [(0, 1 - kernel.shape[2] % 2), (0, 0), (0, 0)])
