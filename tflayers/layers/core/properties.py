"""What the compiler's passes ask a layer, so that none of them tests for a class.

Each default is safe for a layer of which nothing is known: at worst, an optimisation skips it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from tflayers.options import Options, Parsed
from tflayers.tensor import Data, Dim

if TYPE_CHECKING:
    from tflayers.layers.core.layer import Layer, LayerRef

Nesting = Literal["subnetwork", "unit", "masked unit", "branches", "body"]


class FoldableWeights(NamedTuple):
    """The parameters of a layer whose output is linear in them, feature by feature."""

    weights: str
    bias: str
    option: str  # that names a layer instead of `weights`. `<option>_axes` gives that layer's axes.
    out_axis: int  # of the output features in the weights
    rank: int | None = None  # of the parameter, if such a layer lacks its second axis


class FoldContext(NamedTuple):
    """Given to `scale_and_shift`. Its functions give None for a value that differs from run to run."""

    out: Data
    feature: Dim
    behavior_version: int
    params: Mapping[str, Any]
    sources: Sequence[Data]
    position: int  # of the source that is scaled and shifted
    source: Callable[[int], Any]
    input: Callable[[LayerRef], Any]


class LayerProperties(Options):
    """A base of `Layer`."""

    nested_layers: ClassVar[Nesting | None] = None
    """How its options hold the dicts of further layers."""

    is_choice: ClassVar[bool] = False
    uses_target: ClassVar[bool] = False
    """Whether the option `target` means something to it even without a loss."""
    may_name_loop_size: ClassVar[bool] = False
    """Whether, in a loop, `size_target` may name the loop's target, whose time the layer's steps already have."""
    sums_from_initial_output: ClassVar[bool] = False
    holds_source_in_loop: ClassVar[bool] = False
    """Whether, in a loop, it repeats its source's last value, and so needs that source's initial output."""
    joins_features: ClassVar[bool] = False
    """Whether the output has the features of all sources side by side."""
    keeps_feature_axis: ClassVar[bool] = False
    """Whether the output has the source's feature axis, even if `in_dim` names another."""
    out_dim_selects_features: ClassVar[bool] = False
    """Whether an `out_dim` that is another static axis of its one source acts as `in_dim`."""
    picks_hypothesis: ClassVar[bool] = False
    """Whether its source has a value for each hypothesis, and its output one for each sequence."""
    reads_beam: ClassVar[tuple[Literal["inside", "after"], ...]] = ()
    """If it reads a search's `Beam`: where it may stand, in relation to that search's loop."""
    source_option: ClassVar[str | None] = None
    """An option that is another name for `from`."""
    learns_statistics: ClassVar[bool] = False
    """Whether `"trainable": False` also stops the updates of its statistics."""
    may_be_assigned: ClassVar[bool] = False
    """Whether its parameter is what an `assign` layer sets, which `"trainable": False` then does not prevent."""

    option_of_further_refs: ClassVar[str] = "state"
    """The option that a message blames for an error in `further_refs`."""
    batch_norm_scope: ClassVar[str] = ""
    """What precedes the names of the parameters that its option `batch_norm` adds, unless it has a `name_scope`."""

    scope_in_returnn: ClassVar[str] = ""
    """What follows the layer's name in the name of its output, in a graph that RETURNN has built."""

    @classmethod
    def inner_network(cls, spec: Mapping[str, Any]) -> object:
        """For a subnetwork: its dict, given the entry's."""
        return None

    @classmethod
    def implied_options(cls, name: str, spec: Mapping[str, Any]) -> Mapping[str, Any]:
        """The common options that it sets for its entry, such as a loss. `name` is that entry's, within its dict."""
        return {}

    def runs_users_code(self) -> bool:
        return any(callable(value) and not isinstance(value, Parsed) for value in vars(self).values())

    def longest_source(self) -> int | None:
        """The most frames that its source may have, so that a dataset can be checked before it is read."""
        return None

    def is_identity(self) -> bool:
        """Whether, outside training, the output is the first source, and each sub-output the source that follows."""
        return False

    def renamed_dims(self) -> Mapping[Dim, Dim] | None:
        """For a layer that changes what axes mean and leaves the values alone: the new dim for each old one."""
        return None

    def is_random(self, *, training: bool) -> bool | None:
        """Whether it draws random numbers in that mode. None means that it may."""
        return None if self.runs_users_code() else False

    def mixes_batch(self, out: Data) -> bool | None:
        """Whether one sequence's result depends on the others. `out` is its template. None means that it may."""
        return None if self.runs_users_code() else False

    def is_self_contained(self) -> bool:
        """Whether its ops follow from its options and inputs alone, so that one trace can serve all copies of it."""
        return not (self.runs_users_code() or self.carried_states() or self.is_random(training=True) is None)

    def is_checked_by_infer(self, *sources: Data) -> bool:
        """Whether tracing it can show no further mistake of the user's."""
        return self.is_self_contained()

    def gradient_source(self) -> LayerRef | None:
        """If it differentiates other layers, which must then be built as for training: with respect to which."""
        return None

    def recurrent_direction(self) -> int | None:
        """For a recurrent layer: 1 if it runs forwards, and -1 if backwards."""
        return None

    def carried_states(self) -> Mapping[str, bool]:
        """The sub-outputs that one training step hands to the next, each with whether a new epoch resets it."""
        return {}

    # Shape inference

    def follows_out_type(self) -> bool:
        """Whether the option `out_type` decides its template, and is not merely checked."""
        return False

    def broadcast_type(self, x: Data) -> str | None:
        """If the output has the shape that the sources broadcast to: its dtype, given one of the sources."""
        return None

    def takes_strings(self) -> bool:
        """Whether it may read a value of the dtype "string"."""
        return self.is_identity() or self.runs_users_code()

    def picks_class(self) -> bool:
        """Whether it is a `choice` that searches: it gives one class index, and prunes its loop's hypotheses."""
        return False

    def on_hypotheses(self, fixed: tuple[Dim, ...]) -> Layer | None:
        """The layer that takes this one's place where its source has a value for each hypothesis.

        On the dynamic axes `fixed`, all hypotheses of a sequence have one length.
        """
        return None

    def constant_where(self, result: bool) -> int | None:
        """For a comparison: the number that its source must be wherever the output is `result`."""
        return None

    # Optimisations for inference

    def known_truth(self, *sources: bool | None) -> bool | None:
        """For an output of one bool: its value outside training, if those of the sources that are known decide it."""
        return sources[0] if self.is_identity() else None

    def side_taken(self, truth: Callable[[LayerRef], bool | None]) -> Sequence[LayerRef] | None:
        """For a layer with a condition that `truth` decides: the layers that give its output and each sub-output."""
        return None

    def foldable_weights(self) -> FoldableWeights | None:
        """The weights and the bias that a following batch norm can be folded into."""
        return None

    def scale_and_shift(self, ctx: FoldContext) -> tuple[Any, Any] | None:
        """If, outside training, it multiplies each feature by a fixed number and adds another: those, in NumPy."""
        return None

    # Fine-tuning

    def weight_matrix(self, *sources: Any, **_: Any) -> str | LayerRef | None:
        """The parameter, or the layer, that it multiplies its source by. The setting `lora` can update it."""
        return None

    # Checkpoints

    def as_initializer(self) -> Any:
        """If it needs no other layer: what `init` takes to give a variable such values."""
        return None

    def initial_checkpoint(self) -> tuple[str, str] | None:
        """The checkpoint that its layers' parameters start from, and what stands before their names there."""
        return None

    def param_blocks(self, name: str, shape: Sequence[int], inputs: list[int], out: Data) -> dict[int, list[int]]:
        """For axes of a parameter, the sizes of the blocks that lie along it, such as gates.

        `inputs` are the widths of the sources that were joined. When pretraining grows a layer, each block grows apart.
        """
        return {}
