"""onnxruntime's `MatMulNBits` as a peer of the affine linear, on the CPU."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import onnx
import onnxruntime

from quiree.runtime.bench import formulas
from quiree.runtime.bench.timing import Call, Contestant, cores, rotating
from quiree.runtime.bench.trials import Trial
from quiree.runtime.devices import Host
from quiree.runtime.dtypes import F32

# Its accuracy levels.
_LEVELS = {"f32": 0, "int8": 4}


def onnxruntime_peers(trial: Trial) -> Mapping[str, Callable[[], Contestant]]:
    if trial.op != "affine_linear" or not isinstance(trial.device, Host):
        return {}
    if len(trial.arguments) > 2 or 8 % trial.arguments[1].bits:
        return {}
    return {
        f"onnxruntime, {name} activations": functools.partial(_contestant, trial, level)
        for name, level in _LEVELS.items()
    }


@functools.cache
def _share_threads() -> None:
    """Otherwise each session's own threads would spin while the next session runs."""
    onnxruntime.set_global_thread_pool_sizes(cores(), 1)


def _contestant(trial: Trial, level: int) -> Contestant:
    """It gets our codes and scales, but the symmetric offsets that it is fastest with."""
    _share_threads()
    x, weight = trial.arguments[0].astype(F32), trial.arguments[1]
    scales = weight.scales.astype(F32)
    stored = {"codes": weight.packed.view(np.uint8).reshape(*scales.shape, -1), "scales": scales}
    node = onnx.helper.make_node(
        "MatMulNBits", ["x", *stored], ["y"], domain="com.microsoft",
        K=weight.k, N=weight.n, bits=weight.bits, block_size=weight.group_size, accuracy_level=level,
    )  # fmt: skip
    given, returned = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy"
    )
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in stored.items()]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "linear", [given], [returned], constants),
        opset_imports=[onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    ).SerializeToString()
    options, y = onnxruntime.SessionOptions(), np.empty((len(x), weight.n), F32)
    options.use_per_session_threads = False

    def bound_call() -> Call:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        return lambda: (session.run_with_iobinding(binding), x, y)  # The binding has only their addresses.

    call = rotating(bound_call() for _ in range(trial.copies(len(model))))
    call()
    matrix = formulas.decoded(formulas.codes_of(weight), scales, -(2 ** (weight.bits - 1)) * scales)
    trial.check_peer([y], formulas.first_products(x, matrix))
    return Contestant(call)
