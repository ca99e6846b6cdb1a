"""An 8-bit replacement for `torch.nn.Linear`, for inference on tensors in host memory."""

import torch

import quiree
from quiree import ops

affine_linear = quiree.jit(ops.affine_linear, target="cpu")


class QuantizedLinear(torch.nn.Module):
    def __init__(self, dense: torch.nn.Linear) -> None:
        super().__init__()
        self.bias = dense.bias
        self.weight = affine_linear.put(quiree.quantize_affine(dense.weight.detach(), bits=8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = torch.from_dlpack(affine_linear(x, self.weight))  # It shares the result's memory.
        return y if self.bias is None else y + self.bias


torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.GELU(), torch.nn.Linear(128, 128))
x = torch.randn(2, 128)
with torch.inference_mode():
    dense = model(x)
    model[0], model[2] = QuantizedLinear(model[0]), QuantizedLinear(model[2])
    quantized = model(x)
torch.testing.assert_close(quantized, dense, atol=0.01, rtol=0)
print(f"8-bit weights moved the result by at most {(quantized - dense).abs().max():.4f}")
