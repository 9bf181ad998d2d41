"""Transformers as modules equal the layer `transformer`, and a loop caches their keys and values in place."""

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.frontend.running import (
    BACKENDS,
    EXTERN_DATA,
    Compiled,
    Eager,
    Model,
    classes,
    feat,
    marking,
    on,
    sequences,
    time,
)
from tests.frontend.test_contract import same
from tests.streaming.chunks import assert_streams, noise
from tflayers import Dim, batch_dim, single_step_dim
from tflayers.compiler.blocks import members_of
from tflayers.compiler.build_plan import make_plans
from tflayers.layers.loop import Stacked
from tflayers.runtime.network import CompiledNetwork

SEQS = sequences((40, 0, 3))  # more than one block of the cache
HEADS = {"key_dim_total": feat, "value_dim_total": feat, "num_heads": 2}


def llama(m):
    attention = rf.build_dict(rf.GroupedQueryAttention, num_kv_heads=2, causal=True, rotary_base=50, with_bias=False)
    options = {"num_layers": 2, "num_heads": 4, "layer_opts": {"self_att": attention}, "norm": rf.RMSNorm}
    options |= {"ff": rf.decoder.transformer.FeedForwardGated, "ff_dim": 5, "pos_enc": None, "input_embedding_scale": 1}
    return m.add(rf.decoder.transformer.TransformerDecoder(None, classes, 8, **options))


def as_layers(weights):
    """The same model as a dict, and its parameters."""
    blocks = {"class": "transformer", "from": "embed", "n_out": 8, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2}
    blocks |= {"causal": True, "rotary_base": 50, "with_bias": False, "norm": "rms_norm", "epsilon": 1e-6}
    network = {
        "embed": {"class": "linear", "from": "data:classes", "n_out": 8, "with_bias": False},
        "blocks": blocks | {"gated": True, "activation": "swish", "ff_dim": 5},
        "output": {"class": "linear", "from": "blocks", "n_out": 5, "with_bias": False},
    }
    own = {name.removeprefix("parts.0."): value for name, value in weights.items()}
    params = {"embed/W": own["input_embedding.weight"], "output/W": own["input_embedding.weight"].T}
    params["blocks/norm/scale"] = own["final_layer_norm.scale"]
    names = {"attention_norm/scale": "self_att_layer_norm.scale", "ff_norm/scale": "ff_layer_norm.scale"}
    names |= {f"{name}/W": f"self_att.{name[0]}.weight" for name in ("query", "key", "value")}
    names |= {"attention_out/W": "self_att.proj.weight", "ff_out/W": "ff.linear_out.weight"}
    for n in range(2):
        block = {theirs: own[f"layers.{n}.{ours}"] for theirs, ours in names.items()}
        block["ff_gate/W"], block["ff_hidden/W"] = np.split(own[f"layers.{n}.ff.linear_ff.weight"], 2, 1)
        params |= {f"blocks/block{n + 1}/{name}": value for name, value in block.items()}
    return network, params


def classes_of(network):
    return [spec["class"] for spec in network.values()]


def ops_in_loops(net):
    (program,) = net._programs.values()
    return [
        node.op for function in program.function.graph.as_graph_def().library.function for node in function.node_def
    ]


def test_a_llama_style_decoder_equals_the_layer_transformer():
    def logits(m, data):
        decoder = llama(m)
        start = decoder.default_initial_state(batch_dims=[batch_dim])

        def body(label, state):
            return decoder(label, spatial_dim=single_step_dim, state=state)

        stepwise, _, _ = rf.scan(spatial_dim=time, initial=start, xs=data["classes"], body=body)
        return decoder(data["classes"], spatial_dim=time, state=start)[0], stepwise

    modules = Compiled(logits)
    assert [classes_of(modules.network).count(name) for name in ("attention", "rotary_encoding")] == [2, 4]
    network, params = as_layers(modules.net.get_params())
    net = tflayers.compile(network, EXTERN_DATA)
    net.set_params(params)
    same(modules.run(SEQS), [[one["output"]] * 2 for one in net.run(SEQS)], "modules against layers")


def fed_back(*, change=lambda state: state, cls=rf.CausalSelfAttention, **options):
    """Each step reads the last one's result, so that nothing is hoisted."""

    def function(m, data):
        attention = m.add(cls(feat, feat, **HEADS, **options))

        def body(frame, state):
            y, history = attention(frame + state[0], single_step_dim, state=state[1])
            return y, (y, change(history))

        start = rf.zeros([feat]), attention.default_initial_state(batch_dims=[batch_dim])
        return rf.scan(spatial_dim=time, initial=start, xs=data["data"], body=body)[0]

    return function


@pytest.mark.parametrize("options", [{}, {"cls": rf.GroupedQueryAttention, "causal": True, "rotary_base": 9}])
def test_a_loop_writes_the_cache_in_place_and_carries_no_copy_of_it(options):
    compiled = Compiled(fed_back(**options))
    same(results := compiled.run(SEQS), Eager(fed_back(**options)).run(SEQS), "layers against torch")
    ops = ops_in_loops(compiled.net)
    assert (ops.count("TensorScatterUpdate"), ops.count("Softmax")) == (2, 1)
    plan = compiled.net.plan
    (stacked,) = (node for node in plan.nodes if isinstance(node.layer, Stacked))
    needed = [plan.nodes[index].path for index in members_of(plan, "loop/body", stacked.needs)]
    assert "loop/body/data:frame0" in needed and not [path for path in needed if "accum" in path]
    plans = make_plans(compiled.network, EXTERN_DATA, 24)
    copying = CompiledNetwork(*plans, 1, params=compiled.net.get_params(), disabled=["kv_cache"])
    same([[one["out0"]] for one in copying.run(SEQS, ["out0"])], results, "without kv_cache")


def test_a_history_that_the_body_changes_stays_explicit():
    function = fed_back(change=lambda state: rf.State(state, v_accum=state.v_accum / 2))
    compiled = Compiled(function)
    assert "attention" not in classes_of(compiled.network["loop"]["body"])
    same(compiled.run(SEQS), Eager(function).run(SEQS), "layers against torch")


def test_a_loop_in_a_branch_keeps_its_history_explicit():
    def function(m, data):
        return rf.cond(rf.get_run_ctx().train_flag, lambda: fed_back()(m, data), lambda: data["data"])

    network = rf.to_network(Model, marking(function), EXTERN_DATA, behavior_version=24)
    assert tflayers.infer(network, EXTERN_DATA) and "'class': 'attention'" not in repr(network)


def test_a_causal_encoder_streams():
    def function(m, data):
        attention = rf.build_dict(rf.GroupedQueryAttention, causal=True, rotary_base=9)
        options = {"num_layers": 1, "num_heads": 2, "input_embedding": None, "layer_opts": {"self_att": attention}}
        learned = rf.build_dict(rf.LearnedPositionalEncoding, max_length=10)
        encoder = rf.encoder.transformer.TransformerEncoder(feat, feat, pos_enc=learned, **options)
        m.add(encoder)(data["data"], spatial_dim=time).mark_as_default_output()

    extern_data = {"data": EXTERN_DATA["data"]}
    network = rf.to_network(
        Model, lambda model, extern_data, **_: function(model, extern_data), extern_data, behavior_version=24
    )
    assert_streams(tflayers.compile(network, extern_data), {"data": noise(7, 4)}, [[0, 3, 2]])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_sequence_beyond_the_learned_positions_is_an_error(backend):
    def function(m, data):
        return data["data"] + m.add(rf.LearnedPositionalEncoding(feat, max_length=39))(spatial_dim=time)

    with pytest.raises(tflayers.Error, match=r"test_transformer.py, line .*outside.* (0 to 38|Dim.39)"):
        on(backend, function).run(SEQS)


@pytest.mark.parametrize(("size", "inner"), [(96, 256), (97, 512), (512, 1536)])
def test_the_default_width_of_the_gated_feed_forward(size, inner):
    assert rf.decoder.transformer.FeedForwardGated(Dim(size)).linear_ff.weight.shape == (size, 2 * inner)
