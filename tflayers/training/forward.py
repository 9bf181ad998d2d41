"""What `tflayers forward` does: writes a layer's output for each sequence to an HDF file."""

from __future__ import annotations

import numpy as np

from tflayers.config.loading import Config
from tflayers.errors import Error
from tflayers.runtime.feeding import Signature
from tflayers.training.checkpoints import load_network
from tflayers.training.display import Display
from tflayers.training.reading import Reader


def forward_to_hdf(config: Config, checkpoint: str, dataset: str, layer: str, path: str, display: Display) -> int:
    """Keeps the dataset's order and tags. Returns the number of sequences."""
    from tflayers.datasets import SimpleHDFWriter  # here, because h5py is slow to import

    port = config.plan.port(layer)
    template = config.plan.template(port)
    output = Signature.of(layer, template)
    if output.dtype == "complex64":
        raise Error(f"the layer {layer!r} is complex, which HDF files cannot hold. Forward its 'abs' instead.")
    reader = Reader(config, dataset, [port])
    # The layout has axes with stored lengths, and then at most one feature axis.
    has_features = bool(output.shape) and output.shape[-1] is not None and not template.sparse
    sized_axes = len(output.shape) - has_features
    dim = output.shape[-1] if has_features else output.classes
    groups = reader.split(np.arange(len(reader.dataset)), keep_order=True)
    with SimpleHDFWriter(path, dim, ndim=max(sized_axes, 1) + has_features) as writer:
        net = load_network(config, checkpoint)
        with display.progress(dataset, len(reader.dataset)) as advance, reader.batches(groups) as batches:
            for indices, batch in zip(groups, batches, strict=True):
                padded, *lengths = net.forward_program([layer], search=False)(batch, net.noise_seed())
                sizes = [
                    lengths.pop(0) if size is None else np.full(batch.size, size) for size in output.shape[:sized_axes]
                ]
                if not sizes:  # one value for the sequence is stored as one frame
                    padded, sizes = padded[:, None], [np.ones(batch.size, np.int32)]
                writer.insert_batch(
                    padded, dict(enumerate(sizes)), [reader.dataset.tag(index) for index in indices.tolist()]
                )
                advance(batch.size, "")
    return len(reader.dataset)
