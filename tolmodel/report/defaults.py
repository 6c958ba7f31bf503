"""The pairs that other libraries use when given none. The tests hold them against the libraries."""

from tolmodel.formats import Format, bf16, fp16, fp32, fp64

# torch.testing.assert_close as (atol, rtol). It asks for equality in any other format.
_TORCH = {bf16: (1e-5, 1.6e-2), fp16: (1e-5, 1e-3), fp32: (1e-5, 1.3e-6), fp64: (1e-7, 1e-7)}
# JAX's test utilities use one number for both.
_JAX = {"bfloat16": 1e-2, "float16": 1e-3, "float32": 1e-6, "float64": 1e-15, "float4_e2m1fn": 1.0}
_JAX_FP8 = 1e-1


def library_defaults(fmt: Format) -> dict[str, tuple[float, float]]:
    """(atol, rtol) by library, where it has a pair for this format."""
    pairs = {"torch": _TORCH[fmt]} if fmt in _TORCH else {}
    if both := _JAX_FP8 if fmt.name.startswith("float8") else _JAX.get(fmt.name):
        pairs["JAX"] = (both, both)
    return pairs
