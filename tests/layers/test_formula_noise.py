import numpy as np
import pytest

import tflayers
from tflayers.layers.formula.tf_names import TensorFlowNames
from tflayers.lazy import tf as real

DRAWS = (
    """
tf.random_uniform([8]); tf.random.uniform([8], seed=3); tf.to_float(tf.random.uniform([8], 0, 10**6, tf.int32))
tf.random_normal([8]); tf.compat.v1.random.truncated_normal([8]); tf.random.gamma([4], [1., 2.])
tf.random.poisson([8], 1e4); tf.compat.v1.random.poisson(1e4, [8]); tf.random.shuffle(tf.range(8.))
tf.to_float(tf.random.categorical(tf.zeros([1, 99]), 8)); tf.to_float(tf.multinomial(tf.zeros([1, 99]), 8))
tf.reduce_sum(tf.nn.dropout(tf.ones([8, 999]), 0.5), 1); tf.image.random_crop(tf.range(9999.), [8])
tf.reduce_sum(tf.compat.v1.nn.dropout(tf.ones([8, 999]), keep_prob=0.5), reduction_indices=1)
tf.cond(tf.shape(source(0))[0] > 0, lambda: tf.random_uniform([8]), lambda: tf.zeros([8]))
""".strip()
    .replace("\n", "; ")
    .split("; ")
)
SEQS = [{"data": [0.0]}]


def drawn(formulas, size=8):
    """For a seed, each formula's values."""
    network = {
        f"l{i}": {"class": "eval", "eval": f"tf.reshape({formula}, [1, {size}]) + source(0)", "n_out": size}
        for i, formula in enumerate(formulas)
    }
    names = list(network)
    net = tflayers.compile(network | {"output": {"class": "copy", "from": names}}, {"data": {"shape": (1,)}})

    def run(seed):
        net.next_seed = lambda: seed
        return net.run(SEQS)[0]["output"].reshape(len(names), size)

    return run


def test_every_op_follows_from_the_seed_the_step_and_the_layer():
    run = drawn([*DRAWS, DRAWS[0]])
    first = run((1, 5))
    np.testing.assert_array_equal(first, run((1, 5)))
    assert (first != run((1, 6))).any(1).all() and (first != run((2, 5))).any(1).all()
    assert (first[0] != first[-1]).all()


def test_each_op_and_each_iteration_draws_its_own():
    one = "tf.random_uniform([1])"
    loop = "tf.while_loop(lambda i, x: i < {0}, lambda i, x: (i + 1, x + tf.one_hot([i], {0}, axis=0) * {1}), {2})[1]"
    inner = f"tf.reshape({loop.format(4, one, '(0, tf.zeros([4, 1]))')}, [4])"
    run = drawn(
        [
            f"tf.concat([{one} for _ in range(8)], 0)",
            loop.format(8, one, "(0, tf.zeros([8, 1]))"),
            loop.format(2, inner, "[0, tf.zeros([2, 4])]"),
            f"tf.map_fn(lambda x: x + {one}, tf.zeros([8, 1]))",
        ]
    )
    np.testing.assert_array_equal(run((1, 5)), run((1, 5)))
    assert len(np.unique([run((1, 5)), run((1, 6)), run((2, 5))])) == 3 * 4 * 8


def test_noise_that_cannot_be_repeated_warns():
    with pytest.warns(tflayers.NetworkWarning, match="layer 'l0'.*a resumed run will differ"):
        run = drawn(["tf.scan(lambda _, x: tf.random_uniform([]), tf.zeros([8]), 0.)"])
        assert len(np.unique(run((1, 1)))) == 8


def test_a_loop_returns_what_its_version_of_tensorflow_does():
    def count(tf, **options):
        return tf.while_loop(lambda i: i < 3, lambda i: i + 1, [real.constant(0)], **options)

    assert (count(TensorFlowNames(1)), count(TensorFlowNames(2), maximum_iterations=2)) == (3, [2])


@pytest.mark.parametrize(
    ("version", "shape", "size", "axis"), [(1, (2, 2), 2, 0), (2, (2, 2), 2, 1), (1, (3, 2), 2, 1), (2, (2, 3), 2, 0)]
)
@pytest.mark.parametrize("is_known", [True, False])
def test_where_with_a_vector(version, shape, size, axis, is_known):
    if not is_known and (version, axis) == (1, 1):
        shape, axis = (2, 3), 0  # TensorFlow 1 code always means rows, unless the shapes show otherwise
    specs = [
        real.TensorSpec([size if is_known else None], real.bool),
        real.TensorSpec(shape if is_known else [None] * 2),
    ]
    where = real.function(lambda mask, x: TensorFlowNames(version).where(mask, x, 0 * x), specs, autograph=False)
    expected = np.broadcast_to(np.expand_dims([1, 0], 1 - axis), shape)
    np.testing.assert_array_equal(where([True, False], real.ones(shape)), expected)


def test_tensorflows_own_noise_warns_in_training():
    noisy = {"class": "eval", "from": "data", "eval": lambda source: source(0) + real.random.normal([1])}
    network = {"noisy": noisy, "output": {"class": "linear", "from": "noisy", "n_out": 1, "loss": "as_is"}}
    with pytest.warns(tflayers.NetworkWarning, match="layer 'noisy'.*RandomStandardNormal.*a resumed run will differ"):
        tflayers.Trainer(tflayers.compile(network, {"data": {"shape": (1,)}}))
