"""ONNX Runtime's own operators for the norms and RoPE, forward only."""

import os
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .case import Contender, Unavailable
from .inputs import EPS, Inputs

_NAME = "ONNX Runtime"
_OPSET, _IR_VERSION = 23, 11
# An operator, the shape that it takes, its other operands and its attributes.
_Step = tuple[str, tuple[int, ...], list[Tensor], dict[str, Any]]


def onnx_runtime(inputs: Inputs) -> Iterator[Contender]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or it reports to Microsoft from its import on
    onnx, runtime = import_module("onnx"), import_module("onnxruntime")
    if inputs.dtype == torch.bfloat16:
        raise Unavailable("it has no bfloat16 kernels for the CPU")
    model, feed, outs = _model(onnx, inputs)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    yield Contender(_NAME, "forward", lambda: session.run(None, feed))

    binding = session.io_binding()
    for (source, x), (target, y) in zip(feed.items(), outs.items(), strict=True):
        binding.bind_cpu_input(source, x)
        binding.bind_output(target, "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    run = session.run_with_iobinding
    yield Contender(_NAME, "out", lambda: run(binding), lambda _: inputs.outs)


def _steps(inputs: Inputs, x: Tensor, *affine: Tensor | None) -> list[_Step]:
    norm, merged = inputs.form.norm, x.flatten(2).shape
    learned = [t for t in affine if t is not None]
    operator = "LayerNormalization" if norm.kind == "layer" else "RMSNormalization"
    steps: list[_Step] = [(operator, x.shape, learned, {"epsilon": EPS})]
    if norm.extent == "projection":
        steps = [(operator, merged, [t.flatten() for t in learned], {"epsilon": EPS})]
    elif inputs.form.per_head:  # its norms are slow to broadcast
        steps = [(operator, x.shape, [torch.ones(x.shape[-1])], {"epsilon": EPS})]
        steps += [(op, x.shape, [t], {}) for op, t in zip(("Mul", "Add"), learned, strict=False)]
    if inputs.form.rope:
        settings = {"num_heads": x.shape[2], "interleaved": int(inputs.interleaved)}
        settings["rotary_embedding_dim"] = 2 * inputs.cos.shape[-1]
        rotation = "RotaryEmbedding", merged, [inputs.cos, inputs.sin], settings
        steps.insert(0 if norm.after_rope else len(steps), rotation)
    return steps


def _model(onnx: Any, inputs: Inputs) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
    """With inputs and outputs in the shapes of its steps: a `Reshape` at an end costs a copy."""
    helper, feed, outs = onnx.helper, {}, {}
    nodes: list[Any] = []
    constants: list[Any] = []

    def node(operator: str, x: str, operands: list[Any], **attributes: Any) -> str:
        names = [f"{x}.{i}" for i in range(len(operands))]
        constants.extend(map(onnx.numpy_helper.from_array, operands, names))
        nodes.append(helper.make_node(operator, [x, *names], [f"{x}'"], **attributes))
        return f"{x}'"

    def declared(arrays: dict[str, Any]) -> list[Any]:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(inputs.case.dtype))
        return [helper.make_tensor_value_info(name, element, x.shape) for name, x in arrays.items()]

    for i, (x, affine) in enumerate(zip(inputs.xs, inputs.affine(*inputs.weights), strict=True)):
        steps = _steps(inputs, x, *affine)
        last, shape = f"x{i}", steps[0][1]
        feed[last] = x.view(shape).numpy()
        for operator, wanted, operands, attributes in steps:
            if wanted != shape:
                last, shape = node("Reshape", last, [np.array(wanted)]), wanted
            last = node(operator, last, [t.to(x.dtype).numpy() for t in operands], **attributes)
        outs[last] = inputs.outs[i].view(shape).numpy()
    graph = helper.make_graph(nodes, inputs.case.op, declared(feed), declared(outs), constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    return model.SerializeToString(), feed, outs
