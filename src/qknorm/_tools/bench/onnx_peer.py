"""ONNX Runtime's own operators for the norms and RoPE, forward only."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .grid import Contender, Unavailable
from .inputs import EPS, Inputs
from .torch_peers import installed

NAME = "ONNX Runtime"
_OPSET, _IR_VERSION = 23, 11


def onnx_runtime(inputs: Inputs) -> Iterator[Contender]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or it reports to Microsoft from its import on
    onnx, runtime = installed("onnx"), installed("onnxruntime")
    if inputs.dtype == torch.bfloat16:
        raise Unavailable("it has no bfloat16 kernels for the CPU")
    model, feed, outs = _model(onnx, inputs)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    yield Contender(NAME, "forward", lambda: session.run(None, feed))

    binding = session.io_binding()
    for name, x in feed.items():
        binding.bind_cpu_input(name, x)
    for name, y in outs.items():
        binding.bind_output(name, "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    yield Contender(NAME, "out", lambda: session.run_with_iobinding(binding), lambda _: inputs.outs)


class _Step(NamedTuple):
    operator: str
    shape: tuple[int, ...]  # of what it takes
    operands: dict[str, Tensor]
    attributes: dict[str, Any]


def _steps(inputs: Inputs, x: Tensor, multiplier: Tensor, bias: Tensor | None) -> list[_Step]:
    norm, rope, merged = inputs.form.norm, inputs.form.rope, x.flatten(2).shape
    operator = "LayerNormalization" if norm.kind == "layer" else "RMSNormalization"
    learned = {"weight": multiplier} | ({} if bias is None else {"bias": bias})
    if norm.extent == "projection":
        flat = {name: t.flatten() for name, t in learned.items()}
        steps = [_Step(operator, merged, flat, {"epsilon": EPS})]
    elif inputs.form.per_head:  # its norms are slow to broadcast
        steps = [_Step(operator, x.shape, {"ones": torch.ones(x.shape[-1])}, {"epsilon": EPS})]
        for then, (name, t) in zip(("Mul", "Add"), learned.items(), strict=False):
            steps.append(_Step(then, x.shape, {name: t}, {}))
    else:
        steps = [_Step(operator, x.shape, learned, {"epsilon": EPS})]
    if rope is None:
        return steps
    settings = {"num_heads": x.shape[2], "interleaved": int(rope.interleaved)}
    settings["rotary_embedding_dim"] = 2 * inputs.cos.shape[-1]
    turn = _Step("RotaryEmbedding", merged, {"cos": inputs.cos, "sin": inputs.sin}, settings)
    return [turn, *steps] if norm.after_rope else [*steps, turn]


def _model(onnx: Any, inputs: Inputs) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
    """With its inputs and outputs, shaped as its first and last steps have them.

    A `Reshape` at either end would cost a copy.
    """
    helper = onnx.helper
    constants, feed, outs, nodes = {}, {}, {}, []
    for i, (x, affine) in enumerate(zip(inputs.xs, inputs.affine(*inputs.weights), strict=True)):
        steps = _steps(inputs, x, *affine)
        last, shape = f"x{i}", steps[0].shape
        feed[last] = x.view(shape).numpy()
        for operator, wanted, operands, attributes in steps:
            if wanted != shape:
                constants[f"{last}.shape"], shape = np.array(wanted), wanted
                nodes.append(
                    helper.make_node("Reshape", [last, f"{last}.shape"], [last := f"{last}r"])
                )
            own = {f"{last}.{name}": t.to(inputs.dtype).numpy() for name, t in operands.items()}
            constants |= own
            nodes.append(
                helper.make_node(operator, [last, *own], [last := f"{last}'"], **attributes)
            )
        outs[last] = inputs.outs[i].view(shape).numpy()

    def declare(arrays: dict[str, Any]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]

    tensors = [onnx.numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, inputs.case.op, declare(feed), declare(outs), tensors)
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    return model.SerializeToString(), feed, outs
