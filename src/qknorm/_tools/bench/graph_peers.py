"""ONNX Runtime and OpenVINO, forward only, each on the graph that it runs fastest."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .case import Contender, Unavailable
from .inputs import EPS, Inputs

_OPSET, _IR_VERSION = 23, 11
_TELEMETRY = "openvino_telemetry"
_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


def onnx_runtime(inputs: Inputs) -> Iterator[Contender]:
    """Its own norms and RoPE. Each token is a row `[H, 1, d]`, which all of them take as it is."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or it reports to Microsoft from its import on
    onnx, runtime = import_module("onnx"), import_module("onnxruntime")
    if inputs.dtype == torch.bfloat16:
        raise Unavailable("it has no bfloat16 kernels for the CPU")
    helper, feed, outs, nodes, constants = onnx.helper, {}, {}, [], list[Any]()
    for i, affine in enumerate(inputs.affine(*inputs.weights)):
        x, out = (t[i].flatten(0, 1).unsqueeze(-2) for t in (inputs.xs, inputs.outs))
        feed[last := f"x{i}"] = x.numpy()
        for operator, operands, attributes in _onnx_steps(inputs, *affine):
            names = [last, *(f"{last}.{j}" for j in range(len(operands)))]
            arrays = (t.to(x.dtype).unsqueeze(-2).numpy() for t in operands)
            constants += map(onnx.numpy_helper.from_array, arrays, names[1:])
            nodes.append(helper.make_node(operator, names, [last := f"{last}'"], **attributes))
        outs[last] = out.numpy()
    element = helper.np_dtype_to_tensor_dtype(np.dtype(inputs.case.dtype))
    ends = (
        [helper.make_tensor_value_info(x, element, e[x].shape) for x in e] for e in (feed, outs)
    )
    graph, opset = helper.make_graph(nodes, "op", *ends, constants), helper.make_opsetid("", _OPSET)
    model = helper.make_model(graph, opset_imports=[opset], ir_version=_IR_VERSION)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    yield Contender("ONNX Runtime", "forward", lambda: session.run(None, feed))

    binding, run = session.io_binding(), session.run_with_iobinding
    for (source, array), (target, y) in zip(feed.items(), outs.items(), strict=True):
        binding.bind_cpu_input(source, array)
        binding.bind_output(target, "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    yield Contender("ONNX Runtime", "out", lambda: run(binding), lambda _: inputs.outs)


def _onnx_steps(inputs: Inputs, *affine: Tensor | None) -> list[Any]:
    """Each operator, with its other operands and its attributes."""
    norm, learned = inputs.form.norm, [t for t in affine if t is not None]
    operator = "LayerNormalization" if norm.kind == "layer" else "RMSNormalization"
    settings = {"epsilon": EPS, "axis": 1 if norm.extent == "projection" else -1}
    steps = [(operator, learned, settings)]
    if inputs.form.per_head and norm.extent == "head":  # its norms are slow to broadcast
        steps = [(operator, [torch.ones(inputs.form.head_dim)], settings)]
        steps += [(op, [t], {}) for op, t in zip(("Mul", "Add"), learned, strict=False)]
    if inputs.form.rope:
        tables = [t.flatten(0, 1) for t in (inputs.cos, inputs.sin)]
        settings = {"interleaved": inputs.interleaved, "rotary_embedding_dim": 2 * len(tables[0].T)}
        steps.insert(0 if norm.after_rope else len(steps), ("RotaryEmbedding", tables, settings))
    return steps


def import_without_telemetry() -> Any:
    """Importing OpenVINO reports to Google Analytics, unless its telemetry package is missing."""
    before = {name: module for name, module in sys.modules.items() if name == _TELEMETRY}
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules[_TELEMETRY]
        sys.modules.update(before)


def openvino(inputs: Inputs) -> Iterator[Contender]:
    """As its CPU plugin fuses them into norm and RoPE nodes: in float32, and in their dtype."""
    ov, precision = import_without_telemetry(), _TYPES[inputs.dtype]
    ops, element = ov.opset13, getattr(ov.Type, precision)
    parameters, results = [ops.parameter(list(x.shape), element) for x in inputs.xs], []
    for x, affine in zip(parameters, inputs.affine(*inputs.weights), strict=True):
        if inputs.form.norm.after_rope:
            results.append(_normalised(ops, inputs, _rotated(ops, inputs, x), *affine))
        else:
            results.append(_rotated(ops, inputs, _normalised(ops, inputs, x, *affine)))
    model = ov.Model(results, parameters)

    def shared(x: Tensor) -> Any:
        bits = x if inputs.dtype == torch.float32 else x.view(torch.float16)
        return ov.Tensor(bits.numpy(), list(x.shape), element)

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    settings |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}  # as PyTorch's are
    for hint in dict.fromkeys(("f32", precision)):
        compiled = ov.compile_model(model, "CPU", settings | {"INFERENCE_PRECISION_HINT": hint})
        request = compiled.create_infer_request()
        for i, (x, out) in enumerate(zip(inputs.xs, inputs.outs, strict=True)):
            request.set_input_tensor(i, shared(x))
            request.set_output_tensor(i, shared(out))
        run = partial(request.infer, share_outputs=True)  # it keeps their memory in any case
        yield Contender("OpenVINO", "forward", run, lambda _: inputs.outs)


def _like(ops: Any, x: Any, value: Any) -> Any:
    return ops.convert(ops.constant(np.asarray(value, np.float32)), x.get_element_type())


def _normalised(ops: Any, inputs: Inputs, x: Any, multiplier: Tensor, bias: Tensor | None) -> Any:
    constant, whole = partial(_like, ops, x), inputs.form.norm.extent == "projection"
    shape = [*list(x.shape)[:2], multiplier.numel()] if whole else list(x.shape)
    y = ops.reshape(x, shape, False)
    if inputs.form.norm.kind == "layer":  # with four axes, it would fall apart into several nodes
        rows = ops.reshape(y, [1, -1, shape[-1]], False)
        y = ops.reshape(ops.mvn(rows, [2], True, EPS, "inside_sqrt"), shape, False)
    else:
        mean = ops.reduce_mean(ops.power(y, constant(2)), [-1], True)
        y = y * ops.power(ops.sqrt(mean + constant(EPS)), constant(-1))
    y = constant(multiplier.flatten() if whole else multiplier) * y
    if bias is not None:
        y = y + constant(bias.flatten() if whole else bias)
    return ops.reshape(y, list(x.shape), False)


def _rotated(ops: Any, inputs: Inputs, x: Any) -> Any:
    if inputs.form.rope is None:
        return x
    half, d, constant = inputs.cos.shape[-1], inputs.form.head_dim, partial(_like, ops, x)
    cos, sin = (constant(table[:, :, None]) for table in inputs.full_tables(torch.float32))
    y, *rest = ops.variadic_split(x, 3, [2 * half, -1]).outputs() if 2 * half < d else [x]
    if inputs.interleaved:
        a, b = ops.split(ops.reshape(y, [0, 0, 0, -1, 2], True), -1, 2).outputs()
    else:
        a, b = (ops.slice(y, [i], [j], [1], [3]) for i, j in ((0, half), (half, 2**63 - 1)))
    partners = ops.concat([ops.multiply(b, constant(-1)), a], -1)
    if inputs.interleaved:
        partners = ops.reshape(partners, [0, 0, 0, 2 * half], True)
    y = ops.multiply(y, cos) + partners * sin
    return ops.concat([y, *rest], -1) if rest else y
