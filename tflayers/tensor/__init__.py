"""Templates: what is known of a tensor before TensorFlow loads."""

from tflayers.tensor.data import Data
from tflayers.tensor.dim import Dim, batch_dim, single_step_dim

__all__ = ["Data", "Dim", "batch_dim", "single_step_dim"]
