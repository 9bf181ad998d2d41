"""Where a graph's tensors would lie on a machine with a GPU, by TensorFlow's list of kernels."""

import functools

from tflayers.lazy import tf

BRANCHING = {"While": ("cond", "body"), "If": ("then_branch", "else_branch")}


def needed_ops(graph):
    found, waiting = set(), [*(output.op for output in graph.outputs), *graph.control_outputs]
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [*(x.op for x in op.inputs), *op.control_inputs]
    return [op for op in graph.get_operations() if op in found]


def bodies_of(op):
    names = BRANCHING.get(op.type.removeprefix("Stateless"), ())
    return [op.graph._get_function(op.get_attr(name).name).graph for name in names]


@functools.cache
def _gpu_kernels(op_type):
    from tensorflow.python.framework import kernels  # only now, so that tflayers is the first to import TensorFlow

    found = kernels.get_registered_kernels_for_op(op_type).kernel
    return [kernel for device in ("GPU", "DEFAULT") for kernel in found if kernel.device_type == device]


def gpu_kernel(op):
    def allows(constraint):
        wanted = op.get_attr(constraint.name)
        allowed = [*map(tf.as_dtype, constraint.allowed_values.list.type), *constraint.allowed_values.list.s]
        return all(one in allowed for one in (wanted if isinstance(wanted, list) else [wanted]))

    return next((kernel for kernel in _gpu_kernels(op.type) if all(map(allows, kernel.constraint))), None)


def _names(op, arguments):
    """Each argument's name, once for each of its tensors."""
    for one in arguments:
        count = op.get_attr(one.number_attr) if one.number_attr else 1
        yield from [one.name] * (len(op.get_attr(one.type_list_attr)) if one.type_list_attr else count)


def on_host(op):
    """For each input and for each output, whether it is in the host's memory."""
    if op.type == "Placeholder" or bodies_of(op):
        inputs, outputs = ([x.dtype == tf.int32 for x in tensors] for tensors in (op.inputs, op.outputs))
        return [True, *inputs[1:]] if op.type.endswith("If") else inputs, outputs
    if "CPU" in op.device or not (kernel := gpu_kernel(op)):
        return [True] * len(op.inputs), [True] * len(op.outputs)
    sides = op.op_def.input_arg, op.op_def.output_arg
    return [[name in kernel.host_memory_arg for name in _names(op, side)] for side in sides]


def waits(graph, *, is_fed=True):
    """The ops for which the host waits: those whose result it reads from the GPU, or whose size the GPU decides."""
    ops, found = needed_ops(graph), {}
    memory = {op: on_host(op) for op in ops}
    for op in ops:
        if op.type in ("Where", "Unique", "DynamicPartition") and not memory[op][0][0]:
            found[op] = op
        for x, wanted_on_host in zip(op.inputs, memory[op][0], strict=True):
            is_given = x.op.type == "Const" or (is_fed and x.op.type == "Placeholder") or x.dtype == tf.resource
            if wanted_on_host and not memory[x.op][1][x.value_index] and not is_given:
                found[x.op] = op
    return found


def waits_in_loops(graph):
    """As `waits`, for the steps of the loops. The host also reads each step's condition."""
    found = {}
    for op in needed_ops(graph):
        if op.type.endswith("While"):
            condition, body = bodies_of(op)
            decides = condition.outputs[0].op
            while decides.type in ("Identity", "Squeeze"):
                decides = decides.inputs[0].op
            found |= waits(condition, is_fed=False) | waits(body, is_fed=False) | waits_in_loops(body)
            found |= {} if on_host(decides)[1][0] else {decides: op}
    return found
