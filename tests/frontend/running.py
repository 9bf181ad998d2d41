"""Runs one function of the frontend on both backends."""

import contextlib

import numpy as np

import tflayers
import tflayers.frontend as rf
from tflayers import Dim, batch_dim
from tflayers.frontend.core.session import new_session, within

time, other_time = Dim(None, name="time"), Dim(None, name="other_time")
feat, classes, hidden = Dim(4, name="feat"), Dim(5, name="classes"), Dim(6, name="hidden")
EXTERN_DATA = {
    "data": {"dims": [batch_dim, time, feat]},
    "classes": {"dims": [batch_dim, time], "sparse_dim": classes},
    "other": {"dims": [batch_dim, other_time, feat]},
    "labels": {"dims": [batch_dim, other_time], "sparse_dim": classes},
}
BACKENDS = ["layers", "torch"]


def sequences(lengths=(7, 0, 1, 10, 4, 2)):
    rng = np.random.default_rng(0)
    return [
        {
            "data": rng.standard_normal((n, 4)).astype("float32"),
            "classes": rng.integers(0, 5, n),
            "other": rng.standard_normal((m, 4)).astype("float32"),
            "labels": rng.integers(0, 5, m),
        }
        for n, m in zip(lengths, [length // 2 for length in np.roll(lengths, 1)], strict=True)
    ]


class Model(rf.Module):
    """What a step makes its modules on. Their parameters get the same values on both backends."""

    def __init__(self):
        self.parts = rf.ModuleList()

    def add(self, part, *, seeded=True):
        rng = np.random.default_rng(len(self.parts))
        named = [("", part)] if isinstance(part, rf.Parameter) else part.named_parameters()
        for name, parameter in named if seeded else ():
            values = rng.standard_normal(parameter.shape) / 2
            parameter.initial = np.abs(values) + 0.5 if "variance" in name else values
        self.parts.append(part)
        return part


@contextlib.contextmanager
def eagerly(behavior_version=24, **settings):
    with within(new_session("torch", behavior_version, settings)):
        yield


def marking(function):
    """A step whose outputs are `out0`, `out1`, ..., and whose loss depends on every one that holds floats."""

    def step(*, model, extern_data, **_):
        results, ctx = function(model, extern_data), rf.get_run_ctx()
        for number, y in enumerate(results if isinstance(results, tuple | list) else [results]):
            y.mark_as_output(f"out{number}")
            if y.dtype == "float32":
                rf.sin(rf.where(rf.is_finite(y), y, 0.0) + number).mark_as_loss(f"loss{number}")
        step.outputs = dict(ctx.outputs)

    return step


class Compiled:
    def __init__(self, function, extern_data=EXTERN_DATA, behavior_version=24, **settings):
        step = marking(function)
        self.network = rf.to_network(Model, step, extern_data, behavior_version=behavior_version, settings=settings)
        self.net, self.outputs = tflayers.compile(self.network, extern_data), step.outputs

    def run(self, seqs):
        return [list(result.values()) for result in self.net.run(seqs, list(self.outputs))]

    def gradients(self, seqs):
        return self.net.gradients(seqs)

    def train(self, seqs):
        """One training step without an update by gradients. Returns the loss and the parameters after it."""
        self.trainer = getattr(self, "trainer", None) or tflayers.Trainer(
            self.net, optimizer={"class": "sgd"}, learning_rate=0.0
        )
        return self.trainer.step(seqs), self.net.get_params()


class Eager:
    """Its padding holds NaN, and the largest class index."""

    def __init__(self, function, extern_data=EXTERN_DATA, behavior_version=24, **settings):
        self.step, self.extern_data, self.kept = marking(function), extern_data, {}
        self.session = new_session("torch", behavior_version, settings)

    def _step(self, seqs, train=False):
        model, data = Model(), rf.feed(self.extern_data, seqs)
        add = model.add

        def add_with_kept_values(part, **options):
            add(part, **options)
            for name, parameter in model.named_parameters():
                if name in self.kept and parameter.value is None:
                    parameter.initial = self.kept[name]
            return part

        model.add = add_with_kept_values
        rf.init_train_step_run_ctx(train_flag=train)
        data |= {key: x.copy_masked(np.nan if x.dtype == "float32" else 2**31 - 1) for key, x in data.items()}
        self.step(model=model, extern_data=data)
        return model, rf.get_run_ctx()

    def run(self, seqs):
        with within(self.session):
            outputs = self._step(seqs)[1].outputs.values()
            return [[_of_sequence(y, row) for y in outputs] for row in range(len(seqs))]

    def gradients(self, seqs):
        with within(self.session):
            model, ctx = self._step(seqs)
            if (loss := ctx.total_loss().raw_tensor).requires_grad:
                loss.backward()
            trained = {name: one.raw_tensor for name, one in model.named_parameters() if one.is_trained}
            return loss.item(), {
                name: np.zeros(raw.shape) if raw.grad is None else raw.grad.numpy() for name, raw in trained.items()
            }

    def train(self, seqs):
        with within(self.session):
            model, ctx = self._step(seqs, train=True)
            self.kept = {name: one.raw_tensor.detach().numpy() for name, one in model.named_parameters()}
            return ctx.total_loss().raw_tensor.item(), self.kept


def _of_sequence(y, row):
    def cut(dim):
        if dim == batch_dim:
            return row
        lengths = dim.get_size_tensor()
        return slice(int((lengths.raw_tensor[row] if batch_dim in lengths.dims else lengths.raw_tensor).max()))

    return y.raw_tensor.detach().numpy()[tuple(map(cut, y.dims))]


def on(backend, function, *args, **options):
    return {"layers": Compiled, "torch": Eager}[backend](function, *args, **options)


SCALARS = {"data": {"dims": [batch_dim, time]}}


def rows(*values):
    """Sequences for SCALARS."""
    return [{"data": np.array(row, "float32")} for row in values]


def lists(results):
    return [[array.tolist() for array in result] for result in results]
