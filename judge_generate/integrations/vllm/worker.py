"""vLLM's worker, with a judge in its rejection sampler."""

from typing import Any

from vllm.v1.worker.gpu_worker import Worker

from . import check_version
from .sampler import attach_judge
from .settings import Settings


class JudgeWorker(Worker):
    def load_model(self, **options: Any) -> None:
        check_version()
        super().load_model(**options)
        if self.model_runner.is_last_pp_rank:
            attach_judge(self.model_runner, Settings.of(self.vllm_config))

    def judge_stats(self) -> dict[str, int]:
        """For `collective_rpc`."""
        return dict(self.model_runner.rejection_sampler.rounds.totals) if self.model_runner.is_last_pp_rank else {}
