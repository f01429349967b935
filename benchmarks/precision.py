"""python benchmarks/precision.py VERB ...: a command of vrdzoo, as a CPU with native bf16 would compute it.

Such a CPU multiplies bf16 numbers, sums in fp32 and rounds the result. Elsewhere torch's own bf16 is too
slow to use, so this does the same through fp32. It shows what bf16 does to figures, and nothing about speed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from vrdzoo.cli.main import main

PRODUCTS = (
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "convolution",
    "convolution_backward",
    "linear",
    "conv2d",
    "matmul",
)


class ProductsThroughFp32(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name = operator.overloadpacket.__name__
        if not (name in PRODUCTS or "scaled_dot_product" in name) or arguments[0].dtype != torch.bfloat16:
            return operator(*arguments, **options or {})
        arguments, options = tree_map_only(
            torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, (arguments, options or {})
        )
        output = operator(*arguments, **options)
        if "flash_attention" in name:  # whose second result stays in fp32
            return output[0].bfloat16(), output[1]
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, output)


@contextmanager
def as_if_native_bf16() -> Iterator[None]:
    with (
        patch.object(torch.cpu, "get_capabilities", return_value={"avx512_bf16": True}),
        ProductsThroughFp32(),
    ):
        yield


if __name__ == "__main__":
    with as_if_native_bf16():
        main()
