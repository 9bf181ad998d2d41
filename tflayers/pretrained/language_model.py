"""What the decoder-only language models share: their tokenizer, their config, and the layers around their blocks."""

from __future__ import annotations

from typing import Any

from tflayers.config.network_source import Code
from tflayers.errors import Error
from tflayers.options import Count, PositiveInt, option
from tflayers.pretrained.config_text import fill, in_folder
from tflayers.pretrained.family import Family, check_architecture
from tflayers.pretrained.model_files import ModelFiles

_TOKENIZER = "tokenizer.json"

_CONFIG = """# Each line of a text is predicted from the label `start` on, and ends in the label `end`.
start, end = $start, $end
vocab = $vocab
extern_data = $extern_data


def dataset(path, **options):
    return {"class": "LmDataset", "corpus_file": path, "orth_vocab": vocab, **options}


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
        check_architecture(self.architectures, ("LMHeadModel", "ForCausalLM"))
        end = next(iter(self.eos_token_id), None) if isinstance(self.eos_token_id, tuple) else self.eos_token_id
        start = end if self.bos_token_id is None else self.bos_token_id
        if start is None or end is None or max(start, end) >= self.vocab_size:
            raise Error(f"config.json: 'eos_token_id' and 'bos_token_id' must be among the {self.vocab_size:,} labels")
        files.copy(_TOKENIZER, folder)
        output = {"class": "linear", "from": "decoder", "with_bias": False, "use_transposed_weights": True}
        output |= {"reuse_params": "embedding"} if self.tie_word_embeddings else {}
        network = {
            "previous": {"class": "shift_axis", "from": "data", "axis": "T", "amount": 1, "pad_value": Code("start")},
            "embedding": {"class": "linear", "from": "previous", "n_out": self.width(), "with_bias": False},
            **self.blocks(),
            "output": output | {"activation": "log_softmax", "loss": "ce", "target": "data"},
        }
        vocab = {"class": "Tokenizer", "tokenizer_file": in_folder(_TOKENIZER), "seq_postfix": [Code("end")]}
        extern_data = {"data": {"dim": self.vocab_size, "vocab": Code("vocab")}}
        return fill(_CONFIG, start=start, end=end, vocab=vocab, extern_data=extern_data, network=network)
