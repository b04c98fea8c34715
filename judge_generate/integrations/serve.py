"""transformers' own OpenAI-compatible server, with a judge in its `generate`."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from fastapi.responses import JSONResponse
from transformers.cli.serve import Serve
from transformers.cli.serving import server
from transformers.cli.serving.model_manager import ModelLoader

from ..compat import CausalLM
from ..decoding.generate import generate_through
from ..decoding.rows import COUNTS

logger = logging.getLogger(__name__)

# Gives the target, and the arguments that make its `generate` use a draft and a judge. It has to be picklable.
Load = Callable[[], tuple[CausalLM, dict[str, Any]]]


class JudgedGenerate:
    """Takes the place of a model's `generate`, and keeps the totals."""

    def __init__(self, model: CausalLM, fixed: dict[str, Any]) -> None:
        self.model, self.stock, self.fixed = model, model.generate, fixed
        self.totals = Counter(dict.fromkeys(("requests", *COUNTS), 0))

    def __call__(self, **arguments: Any) -> Any:
        """A client can add any argument, through its request's `generation_config`."""
        own = self.fixed["judge"].threshold
        threshold = arguments.get("judge_threshold", 0)
        if not (isinstance(threshold, int | float) and threshold <= own):
            raise ValueError(f"A request may only lower `judge_threshold`, from the server's {own:.3g} down to 0.")
        if taken := arguments.keys() & self.fixed.keys():
            raise ValueError(f"The server sets `{min(taken)}`. Leave it out of the request.")
        output = generate_through(
            self.stock, self.model, (), arguments | self.fixed | {"return_dict_in_generate": True}
        )
        stats = output.judge_stats
        self.totals.update({name: getattr(stats, name) for name in COUNTS}, requests=1)
        logger.info("%d tokens in %d rounds, %d kept by the judge", stats.new_tokens, stats.rounds, stats.judged)
        return output.sequences


class JudgedLoader(ModelLoader):
    def __init__(self, load: Load) -> None:
        super().__init__()
        self.load = load

    def load_model_and_processor(self, model_id: str, on_progress: Callable | None = None) -> tuple[Any, Any]:
        """It runs in the model's own process."""
        model, fixed = self.load()
        model.generate = JudgedGenerate(model, fixed)
        return model, self.load_processor(model_id)


class JudgedServe(Serve):
    """Making one runs it, until it is stopped."""

    def __init__(self, name: str, load: Load, host: str, port: int) -> None:
        self.load = load
        super().__init__(name, host=host, port=port)

    def run(self, *args: Any, **kwargs: Any) -> None:
        self.loader, build_server = JudgedLoader(self.load), server.build_server

        def build_ours(models: Any, *handlers: Any, **options: Any) -> Any:
            app = build_server(models, *handlers, **options)

            @app.get("/judge/stats")
            async def statistics() -> dict[str, Any]:
                return await models.get_engine(None).submit(_statistics)

            @app.exception_handler(ValueError)
            async def bad_request(request: Any, error: ValueError) -> JSONResponse:
                # OpenAI's client shows a cause only in this form.
                return JSONResponse({"error": {"message": str(error), "type": "invalid_request_error"}}, 400)

            return app

        # It builds its app and runs it in one call.
        with patch.object(server, "build_server", build_ours):
            super().run(*args, **kwargs)


def _statistics(model: Any, processor: Any) -> dict[str, Any]:
    totals, judge = model.generate.totals, model.generate.fixed["judge"]
    pace = totals["new_tokens"] / max(1, totals["rounds"])
    return {"threshold": judge.threshold, **totals, "tokens_per_round": pace}
