"""The vLLM plug-in. vLLM loads it in every process, and it acts only if `additional_config` asks for a judge."""

import functools
from typing import Any

KEY = "judge_generate"
KNOWN_VERSIONS = ("0.36",)
WRAPPED = "judge_generate_wrapped"


def register() -> None:
    from vllm import EngineArgs

    stock = EngineArgs.create_engine_config
    if hasattr(stock, WRAPPED):
        return

    @functools.wraps(stock)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        additional = getattr(self, "additional_config", None)
        if not (isinstance(additional, dict) and KEY in additional):
            return stock(self, *args, **kwargs)
        check_version()
        from .settings import prepare_config

        return prepare_config(stock(self, *args, **kwargs))

    setattr(create_engine_config, WRAPPED, True)
    EngineArgs.create_engine_config = create_engine_config


def check_version() -> None:
    """We replace a private method of its rejection sampler, which any release may change."""
    from vllm import __version__

    if ".".join(__version__.split(".")[:2]) not in KNOWN_VERSIONS:
        raise ValueError(
            f"judge_generate knows vLLM {' and '.join(KNOWN_VERSIONS)}, and this is {__version__}. Install that "
            f"version, or take `{KEY}` out of `additional_config`."
        )
