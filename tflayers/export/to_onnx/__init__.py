"""From a traced graph to ONNX, op by op. Importing its modules needs the extra `onnx`.

tf2onnx is no use here: it turns a select into a multiplication, which lets NaN out of the padding, and only logs an op
that it cannot convert.
"""
