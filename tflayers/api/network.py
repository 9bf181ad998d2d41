"""The public `Network`, and `compile`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from tflayers.checkpoints.io import load_network
from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.compiler.build_plan import make_plans, warn_all
from tflayers.decoding.decoder import Decoder, Hypothesis
from tflayers.decoding.scorer import Scorers
from tflayers.decoding.search import make_search
from tflayers.layers.core.target import Optimization
from tflayers.options import Seed, convert_option
from tflayers.runtime.batch import Seq, check_sequences, make_batch
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.program import input_signatures


def compile(
    network: Mapping[str, Any],
    extern_data: Mapping[str, Any],
    *,
    behavior_version: int = 24,
    random_seed: int = 1,
    disabled_optimizations: Sequence[Optimization] = (),
) -> Network:
    """Infers the network, draws its first parameters, and traces `output` for batches of every shape."""
    plan, search_plan = make_plans(network, extern_data, behavior_version)
    warn_all(plan.warnings)
    disabled = convert_option("disabled_optimizations", disabled_optimizations, tuple[Optimization, ...])
    net = Network(plan, search_plan, convert_option("random_seed", random_seed, Seed), disabled=disabled)
    if "output" in plan.layers:
        net.forward_program(["output"], search=False)
    return net


def load_selected(selected: SelectedCheckpoint) -> Network:
    with selected.config.active():
        return cast(Network, load_network(selected.config, selected.checkpoint, Network))


class Network(CompiledNetwork):
    """A network with its parameters. `tflayers.compile` makes one."""

    def search(
        self,
        seqs: Iterable[Seq],
        layer: str = "output",
        *,
        beam_size: int | None = None,
        scorers: Scorers = (),
        decoder: Decoder | None = None,
    ) -> list[list[Hypothesis]]:
        """For each sequence, its hypotheses from the best down.

        `scorers` holds pairs of a `Scorer`, such as a language model, and its weight. `decoder` replaces the usual
        beam search.
        """
        search, seqs = make_search(self.search_plan, layer, beam_size, scorers, decoder), check_sequences(seqs)
        return search.run(self, make_batch(input_signatures(self.search_plan, [search.port]), seqs), seqs)
