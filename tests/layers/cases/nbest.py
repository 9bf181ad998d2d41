from tests.layers.case import Case
from tflayers import Dim, batch_dim

BEAM = Dim(3, name="beam")
EXTERN_DATA = {
    "data": {"dims": [batch_dim, Dim(None, name="time"), BEAM], "sparse_dim": Dim(5)},
    "scores": {"dims": [batch_dim, BEAM]},
    "counts": {"dims": [batch_dim, BEAM], "dtype": "int32"},
}
LAYER = {"class": "nbest", "from": "x", "scores": "scores"}

CASES = [
    Case("whole", LAYER, lambda seq, p: seq["data"][:, seq["scores"].argmax()], extern_data=EXTERN_DATA, streams=False),
    Case(
        "cut",
        LAYER | {"lengths": "counts"},
        lambda seq, p: seq["data"][: seq["counts"][seq["scores"].argmax()], seq["scores"].argmax()],
        extern_data=EXTERN_DATA,
        streams=False,
    ),
]
