"""Real and emulated kernels: the only layer that imports torch, and only on first use."""

import importlib


def require_torch(purpose: str) -> None:
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise ImportError(
            f"{purpose} runs torch kernels. Run `pip install torch` (the extra tolmodel[torch])"
        ) from error
