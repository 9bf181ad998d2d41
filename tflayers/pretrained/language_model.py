"""What the decoder-only language models share: their tokenizer, their config, and the layers around their blocks."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tflayers.config.network_source import Code
from tflayers.options import Count, PositiveInt, option
from tflayers.pretrained.config_text import fill
from tflayers.pretrained.family import Family, check_architecture, start_and_end
from tflayers.pretrained.model_files import ModelFiles
from tflayers.pretrained.tensors import Stored
from tflayers.pretrained.tokenizer import tokenizer_of, written

_CONFIG = """# Each line of a text is predicted from the label `start` on, and ends in the label `end`.
start, end = $start, $end
vocab = $vocab
extern_data = $extern_data
"""
_DATASET = """


def dataset(path, **options):
    return {"class": "LmDataset", "corpus_file": path, "orth_vocab": vocab, **options}

"""
_NETWORK = """
network = $network

batch_size, batch_size_dev = 1000, 250
"""


class CausalLm(Family):
    """A subclass gives these fields its own defaults."""

    architectures: tuple[str, ...] | None = option("Tells which head it has.", default=None)
    vocab_size: PositiveInt = option("The rows of the embedding, which may exceed the tokenizer's tokens.")
    bos_token_id: Count | None = option("The label before each text. Without one, the end label serves.")
    eos_token_id: Count | tuple[Count, ...] | None = option("The end label. Of several, the first counts.")
    tie_word_embeddings: bool = option("Whether the output layer uses the embedding's weights.")

    def width(self) -> int:
        raise NotImplementedError

    def blocks(self) -> dict[str, Any]:
        """The layers from "embedding" to "decoder"."""
        raise NotImplementedError

    def write(self, files: ModelFiles, folder: str) -> str:
        check_architecture(self.architectures, ("LMHeadModel", "ForCausalLM", "GPT2Model", "LlamaModel"))
        start, end = start_and_end(self.bos_token_id, self.eos_token_id, self.vocab_size)
        output = {"class": "linear", "from": "decoder", "with_bias": False, "use_transposed_weights": True}
        output |= {"reuse_params": "embedding"} if self.tie_word_embeddings else {}
        network = {
            "previous": {"class": "shift_axis", "from": "data", "axis": "T", "amount": 1, "pad_value": Code("start")},
            "embedding": {"class": "linear", "from": "previous", "n_out": self.width(), "with_bias": False},
            **self.blocks(),
            "output": output | {"activation": "log_softmax", "loss": "ce", "target": "data"},
        }
        tokenizer = tokenizer_of(files)
        vocab = None if tokenizer is None else written(tokenizer, folder) | {"seq_postfix": [Code("end")]}
        extern_data = {"data": {"dim": self.vocab_size, "sparse": True, "vocab": Code("vocab")}}
        template = _CONFIG + (_DATASET if vocab else "") + _NETWORK
        return fill(template, start=start, end=end, vocab=vocab, extern_data=extern_data, network=network)

    def embeddings(self, name: str, names: Collection[str]) -> dict[str, Stored]:
        """Of two tied tensors, a file may hold either."""
        name = "lm_head.weight" if self.tie_word_embeddings and name not in names else name
        return {"embedding/W": Stored(name), "output/W": Stored("lm_head.weight")}
