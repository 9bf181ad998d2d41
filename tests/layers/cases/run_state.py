from tests.layers.case import Case

CASES = [
    Case("epoch", {"class": "run_state", "key": "epoch"}, lambda seq, p: 1, streams=False),
    Case("outside_training", {"class": "train_flag"}, lambda seq, p: False, streams=False),
    Case("outside_training", {"class": "global_train_step"}, lambda seq, p: 0, streams=False),
]
