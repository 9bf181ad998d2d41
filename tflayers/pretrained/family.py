"""What a family of pretrained models must provide, and how the options of its config.json are read."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from tflayers.compiler.build_plan import warn_all
from tflayers.errors import ErrorList, listing, show
from tflayers.options import Limit, Options, from_mapping
from tflayers.pretrained.model_files import ModelFiles
from tflayers.pretrained.tensors import Stored

ActivationName: TypeAlias = Literal["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish"]
LayerCount: TypeAlias = Annotated[int, Limit("a whole number from 1 to 512", lambda n: 1 <= n <= 512)]

# Those of every model that say where it came from, or how transformers runs it, trains it or generates with it.
_GENERAL = """
    model_type architectures transformers_version transformers.js_config torch_dtype dtype use_cache return_dict
    output_attentions output_hidden_states output_past output_scores torchscript use_bfloat16 tf_legacy_loss
    gradient_checkpointing chunk_size_feed_forward attn_implementation initializer_range id2label label2id num_labels
    problem_type finetuning_task task_specific_params tokenizer_class prefix is_decoder is_encoder_decoder
    bos_token_id eos_token_id pad_token_id sep_token_id decoder_start_token_id tie_word_embeddings tie_encoder_decoder
    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p
    typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids
    num_return_sequences return_dict_in_generate forced_bos_token_id forced_eos_token_id remove_invalid_values
    exponential_decay_length_penalty suppress_tokens begin_suppress_tokens cross_attention_hidden_size
""".split()
_GENERAL_FIXED: Mapping[str, Sequence[object]] = {
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
    "auto_map": ({},),  # the model's own code
    "quantization_config": ({},),
}


class Family(Options):
    """Its fields are the options of config.json that it implements, with the defaults that transformers has."""

    fixed: ClassVar[Mapping[str, Sequence[object]]] = {}
    """Options that are accepted only with one of these values, or with null."""
    ignored: ClassVar[Collection[str]] = ()
    """Options that cannot change the result."""
    tensor_prefixes: ClassVar[tuple[str, ...]] = ()
    """A model with a head puts one of these before the names of its other tensors. `parameters` sees none."""

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> Self:
        fixed, problems = {**_GENERAL_FIXED, **cls.fixed}, ErrorList()
        for name, value in config.items():
            if name in fixed and value is not None and value not in fixed[name]:
                allowed = f", only {listing(fixed[name])}" if fixed[name] and name not in _GENERAL_FIXED else ""
                problems.add(f"the option {name!r} is {show(value)}, which is not supported{allowed}.")
            elif not (
                name in fixed or name in cls.fields or name in cls.ignored or name in _GENERAL or name[:1] == "_"
            ):
                problems.add(
                    f"the option {show(name)} is unknown. If it cannot change the model's results, use "
                    f"tflayers import with --ignore-option {show(name)}."
                )
        with problems.collecting():
            family = from_mapping(cls, {name: value for name, value in config.items() if name in cls.fields})
        problems.raise_any()
        return family

    def write(self, files: ModelFiles, folder: str) -> str:
        """Writes files such as the vocabulary, and returns the part of config.py that describes the model."""
        raise NotImplementedError

    def parameters(self, names: Collection[str]) -> dict[str, Stored]:
        """How each parameter is made from the tensors with these `names`. It may list more than the network has."""
        raise NotImplementedError


def transformer_activation(name: ActivationName) -> dict[str, Any]:
    """The options of a `transformer` layer."""
    if name.startswith("gelu_"):
        return {"activation": "gelu", "activation_opts": {"approximate": True}}
    return {"activation": name}


def start_and_end(start: int | None, end: int | tuple[int, ...] | None, size: int) -> tuple[int, int]:
    """Either stands in for the other. A small model often keeps the defaults of a large one, which it cannot use."""
    given = [start, *(end[:1] if isinstance(end, tuple) else [end])]
    if not (usable := [label for label in given if label is not None and label < size]):
        warn_all(
            [f"none of the {size:,} labels is named to start or end a text. config.py has 0 as `start` and `end`."]
        )
        return 0, 0
    return usable[0], usable[-1]


def check_architecture(architectures: Sequence[str] | None, endings: tuple[str, ...]) -> None:
    """A head for another task would be dropped, and the result would not be the model that was asked for."""
    problems = ErrorList()
    for name in architectures or ():
        if not name.endswith(endings):
            problems.add(f"the architecture {show(name)} is not supported, only those that end in {listing(endings)}.")
    problems.raise_any()
