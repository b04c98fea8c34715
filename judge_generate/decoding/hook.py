"""Makes `judge=` a keyword of every model's `generate`, as soon as transformers' generation code is loaded."""

import functools
import sys
from typing import Any

from wrapt import register_post_import_hook

KEYWORDS = ("judge", "judge_threshold", "judge_guards", "judge_shadow")
GENERATION_MODULE = "transformers.generation.utils"
STOCK = "judge_generate_stock"

_is_wanted = False


def install() -> None:
    """Importing the package calls this. A second call does nothing."""
    global _is_wanted
    _is_wanted = True
    register_post_import_hook(_wrap, GENERATION_MODULE)


def uninstall() -> None:
    """Give transformers its own `generate` back. `judge_generate.generate` still works."""
    global _is_wanted
    _is_wanted = False
    if module := sys.modules.get(GENERATION_MODULE):
        mixin = module.GenerationMixin
        mixin.generate = getattr(mixin.generate, STOCK, mixin.generate)


def _wrap(module: Any) -> None:
    stock = module.GenerationMixin.generate
    if hasattr(stock, STOCK) or not _is_wanted:
        return

    @functools.wraps(stock)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A judge's repository brings the judge that the other keywords are for.
        is_for_a_repository = isinstance(kwargs.get("custom_generate"), str) and "judge" not in kwargs
        if kwargs.keys().isdisjoint(KEYWORDS) or is_for_a_repository:
            return stock(self, *args, **kwargs)
        from .generate import generate_through

        return generate_through(functools.partial(stock, self), self, args, kwargs)

    setattr(generate, STOCK, stock)
    module.GenerationMixin.generate = generate
