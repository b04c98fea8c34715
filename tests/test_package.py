import re
import subprocess
import sys
from pathlib import Path

import pytest

import judge_generate


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_help_loads_no_torch():
    code = "import sys; sys.modules.update(torch=None, transformers=None); from judge_generate.cli.main import main"
    assert "--assistant-model" in run(f"{code}; main(['train', '--help'])").stdout


def test_the_keyword_arrives_with_transformers_and_decoding_needs_no_training_code():
    # transformers may import scikit-learn itself, so the training libraries are made unavailable instead.
    code = """
import sys; sys.modules.update(sklearn=None, datasets=None)
import judge_generate as j
assert "transformers" not in sys.modules
from transformers import AutoConfig, AutoModelForCausalLM
model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", n_embd=8, n_layer=1, n_head=2))
print(model.generate(assistant_model=model.eval(), judge=j.Exact(), max_new_tokens=3).shape)
j.AutoJudgeTrainer
"""
    result = run(code)
    assert "[1, 4]" in result.stdout
    assert "needs datasets. Install judge_generate with its `train` extra" in result.stderr


def test_type_checkers_see_the_names_that_exist():
    pytest.importorskip("datasets")
    declared = re.findall(r"import \w+ as (\w+)", Path(judge_generate.__file__).read_text())
    assert sorted([*declared, "install", "uninstall"]) == sorted(judge_generate.__all__)
    assert all(getattr(judge_generate, name).__name__ == name for name in judge_generate.__all__)
