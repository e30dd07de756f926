"""Mends Triton's interpreter, which misrounds BF16 and FP8 and multiplies BF16 bit patterns as integers.

It also gets the inline assembly that our kernels use.

It reaches into private names. tests/kernels/test_interpreter.py shows whether they still do what is assumed here.
"""

import os
from types import SimpleNamespace

import numpy as np
import torch


def enable():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    types = {
        tl.float32: (torch.float32, np.int32),
        tl.float16: (torch.float16, np.int16),
        tl.bfloat16: (torch.bfloat16, np.int16),
        tl.float8e4nv: (torch.float8_e4m3fn, np.uint8),
    }

    def convert(data, source, target, rounding=None):
        values = torch.from_numpy(np.array(data).view(types[source][1])).view(types[source][0])
        if target == tl.float8e4nv:  # the GPU saturates
            values = values.float().clamp(-448, 448)
        dtype, bits = types[target]
        return values.to(dtype).view(getattr(torch, bits.__name__)).numpy()

    def dot(self, a, b, total, *_):
        left, right = (convert(x.data, x.dtype.scalar, tl.float32).view(np.float32) for x in (a, b))
        product = left.astype(np.float64) @ right  # in float32, BLAS would round by the tile's shape
        return interpreter.TensorHandle((product + total.data).astype(total.data.dtype), total.dtype.scalar)

    def inline_asm(self, text, constraints, operands, *_):
        if text.startswith("lg2.approx"):
            return rough_log2(*operands)
        return on_bf16_pairs(text, operands)

    def rough_log2(x):
        """With the largest error that the instruction may have, so that no kernel relies on less."""
        exact = np.log2(x.data.astype(np.float64))
        error = 2.0**-22 * np.maximum(np.abs(exact), 1) * np.where(x.data.view(np.int32) % 2, 1, -1)
        handle = interpreter.TensorHandle((exact + error).astype(np.float32), tl.float32)
        return SimpleNamespace(get_result=lambda index: handle)

    def on_bf16_pairs(text, operands):
        """The two instructions that kernels/unpack.py has. Each rounds once."""
        pairs = np.broadcast_arrays(*(operand.data for operand in operands))
        a, b, *addend = (torch.from_numpy(np.array(pair, order="C")).view(torch.bfloat16).double() for pair in pairs)
        assert text.split()[0] == ("fma.rn.bf16x2" if addend else "mul.rn.bf16x2")
        result = a * b + addend[0] if addend else a * b
        handle = interpreter.TensorHandle(result.bfloat16().view(torch.int32).numpy(), tl.int32)
        return SimpleNamespace(get_result=lambda index: handle)

    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed_binary_op(self, left, right, operation):
        """It gives a comparison its operands' type. Broadcast, that is an integer mask, which Triton 3.9 refuses."""
        result = binary_op(self, left, right, operation)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    patch_tensor = interpreter._patch_lang_tensor

    def patch_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._convert_float = convert
    interpreter.InterpreterBuilder.binary_op = typed_binary_op
    interpreter.InterpreterBuilder.create_dot = dot
    interpreter.InterpreterBuilder.create_inline_asm = inline_asm
    interpreter._patch_lang_tensor = patch_index
    # Its checks for overflow take a third of the time, and are acted on only when debugging.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    np.seterr(all="ignore")  # NaN and infinity are inputs here
