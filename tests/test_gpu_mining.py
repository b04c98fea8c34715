import pytest
import torch
from oracles import autojudge, selfjudge
from tiny import EOS, tiny_pair
from trainers import LENGTH, PROMPTS, answer_of_tokens, labels_of, make_trainer

from judge_generate import SelfJudgeTrainer, optimize

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_mining_equals_the_papers_procedures(tmp_path):
    model, draft = (optimize(each.cuda()) for each in tiny_pair(eos_token_id=EOS))
    searched = make_trainer((model, draft), tmp_path / "auto").mine()
    scored = make_trainer((model, draft), tmp_path / "self", None, kind=SelfJudgeTrainer).mine()
    for prompt_id, prompt in enumerate(PROMPTS):
        assert labels_of(searched, prompt_id) == autojudge(model, draft, prompt, LENGTH, answer_of_tokens, EOS)[0]
        expected = [label[-1] for label in selfjudge(model, draft, prompt, LENGTH, 20)]
        assert [row["score"] for row in scored if row["prompt_id"] == prompt_id] == pytest.approx(expected, abs=1e-2)
