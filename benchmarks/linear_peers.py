"""Other libraries' linears. Each gives a call that rotates through `copies` weights, after a check."""

import itertools

import numpy as np
import onnx
import onnxruntime
import torch

from quiree.runtime.compare import nmse

onnxruntime.set_global_thread_pool_sizes(torch.get_num_threads(), 1)


def rotating(calls):
    following = itertools.cycle(calls)
    return lambda: next(following)()


def _checked(calls, expected, first_result):
    error = nmse(expected, np.asarray(first_result, np.float64))
    if not error < 1e-3:
        raise AssertionError(f"a peer's answer is off: NMSE {error:.2g}")
    return rotating(calls)


class Symmetric:
    """`scale * (code - 2**(bits - 1))` in groups of 64: the form on which the peers are fastest."""

    def __init__(self, n, k, bits):
        rng = np.random.default_rng(0)
        self.bits, self.codes = bits, rng.integers(0, 2**bits, (n, k), np.uint8)
        self.scales = (2.0 ** rng.integers(-9, -6, (n, k // 64))).astype(np.float32)

    def times(self, x):
        steps = self.codes.reshape(*self.scales.shape, 64).astype(np.float32) - 2 ** (self.bits - 1)
        return x.astype(np.float32) @ (steps * self.scales[..., None]).reshape(self.codes.shape).T


def onnxruntime_nbits(x, weight, copies, level):
    """`MatMulNBits`. Level 0 has float activations, and level 4 rounds them to int8."""
    (n, k), per_byte = weight.codes.shape, 8 // weight.bits
    packed = sum(weight.codes[:, at::per_byte] << weight.bits * at for at in range(per_byte))
    node = onnx.helper.make_node(
        "MatMulNBits", ["x", "codes", "scales"], ["y"], domain="com.microsoft",
        K=k, N=n, bits=weight.bits, block_size=64, accuracy_level=level,
    )  # fmt: skip
    stored = {"codes": packed.reshape(n, k // 64, -1), "scales": weight.scales}
    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy"]
    graph = onnx.helper.make_graph(
        [node], "linear", *ends, [onnx.numpy_helper.from_array(a, name) for name, a in stored.items()]
    )
    versions = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=versions, ir_version=10).SerializeToString()
    options, inputs, y = onnxruntime.SessionOptions(), x.astype(np.float32), np.empty((len(x), n), np.float32)
    options.use_per_session_threads = False

    def bound_call():
        session = onnxruntime.InferenceSession(model, options)
        binding = session.io_binding()
        binding.bind_cpu_input("x", inputs)
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        return lambda: (session.run_with_iobinding(binding), inputs, y)

    calls = [bound_call() for _ in range(copies)]
    return _checked(calls, weight.times(x), calls[0]()[2])


def _torch_calls(function, x, weight, copies, expected):
    calls = [lambda w=weight.clone(): function(x, w) for _ in range(copies)]  # noqa: B008
    return _checked(calls, expected, calls[0]().float())


def torch_int4(x, weight, copies):
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.from_numpy(weight.codes.astype(np.int32)), 1)
    scales = torch.from_numpy(weight.scales.T.copy())
    terms = torch.stack([scales, torch.zeros_like(scales)], -1).bfloat16()
    inputs = torch.from_numpy(x.astype(np.float32)).bfloat16()

    def multiply(x, w):
        return torch._weight_int4pack_mm_for_cpu(x, w, 64, terms)

    return _torch_calls(multiply, inputs, packed, copies, weight.times(x))


def torch_linear(x, weight, copies, dtype):
    x, weight = x.astype(np.float32), weight.astype(np.float32)
    inputs, stored = (torch.from_numpy(array).to(getattr(torch, dtype)) for array in (x, weight))
    return _torch_calls(torch.nn.functional.linear, inputs, stored, copies, x @ weight.T)


def torch_int_mm(x, weight, copies):
    """The int8 product alone: it neither quantizes x nor scales the result."""
    codes = (x.astype(np.float32) * 127).astype(np.int8)
    expected = codes.astype(np.float32) @ weight.astype(np.float32).T
    return _torch_calls(
        lambda x, w: torch._int_mm(x, w.T), torch.from_numpy(codes), torch.tensor(weight), copies, expected
    )
