"""Makes `judge=` a keyword of every model's `generate`."""

import functools
from typing import Any

from transformers import GenerationMixin

from .generate import KEYWORDS, generate_through

STOCK = "judge_generate_stock"


def install() -> None:
    """Importing the package calls this. A second call does nothing."""
    stock: Any = GenerationMixin.generate
    if hasattr(stock, STOCK):
        return

    @functools.wraps(stock)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.keys().isdisjoint(KEYWORDS):
            return stock(self, *args, **kwargs)
        return generate_through(functools.partial(stock, self), self, args, kwargs)

    setattr(generate, STOCK, stock)
    GenerationMixin.generate = generate  # type: ignore[method-assign]


def uninstall() -> None:
    """Give transformers its own `generate` back. `judge_generate.generate` still works."""
    GenerationMixin.generate = getattr(GenerationMixin.generate, STOCK, GenerationMixin.generate)  # type: ignore[method-assign]
