import tflayers.frontend as rf
from tests.frontend.case import case
from tests.frontend.running import classes, feat, time
from tflayers import batch_dim


@case(lambda x, seq, p: seq["classes"])
def a_choice_takes_its_target_outside_search(m, x, data):
    scores = m.add(rf.Linear(feat, classes))(x)

    def body(step, state):
        return rf.choice(step[0], axis=classes, beam_size=2, target=step[1]), state

    label = rf.Tensor("label", [batch_dim], sparse_dim=classes)
    return rf.scan(spatial_dim=time, initial=(), xs=(scores, data["classes"]), ys=label, body=body)[0]
