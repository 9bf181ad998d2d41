"""The interface through which users write the results of `tflayers forward` themselves."""

from __future__ import annotations

from typing import Any


class ForwardCallback:
    """Override what you need, and give an instance or the class as the setting `forward_callback`."""

    def init(self, *, model: Any) -> None:
        """Runs once, before the first sequence. `model` is the `Network`."""

    def process_seq(self, *, seq_tag: str, outputs: Any) -> None:
        """Runs for each sequence. `outputs` maps each layer's name to its unpadded array."""

    def finish(self) -> None:
        """Runs once, after the last sequence. It does not run after an error."""
