"""For `accelerate launch -m judge_generate.cli`."""

from .main import main

main()
