"""PROJECTS the gain over plain decoding for models that cannot run here. It measures nothing.

A pass is taken to last as long as reading its weights does, times what was measured for the models that did run. The
defaults are docs/benchmarks.md's for an H100. Prefill and attention over a long text are left out.
"""

import argparse

from judge_generate.drafters.budget import Prices, best_window
from judge_generate.runtime.costs import PassCosts
from judge_generate.tables import markdown_table


def project(verify, draft_step, acceptance, rows=1):
    """The best chain, and its gain over plain steps of the same model."""
    window, pace = best_window([acceptance] * rows, Prices(verify, lambda rows, steps: draft_step * steps))
    return window, pace * float(verify(rows)) / rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--measured-billions", type=float, default=8.0, help="the size of the target that was timed")
    parser.add_argument("--target-ms", type=float, default=9.3, help="its pass of a few tokens")
    parser.add_argument("--draft-ms", type=float, default=2.3, help="a draft step")
    parser.add_argument("--free-tokens", type=int, default=64, help="in a pass, before it costs more than reading")
    parser.add_argument("--billions", type=float, nargs="+", default=[8, 70], help="the targets to project for")
    parser.add_argument("--acceptance", type=float, nargs="+", default=[0.7, 0.8, 0.9], help="`check` measures yours")
    parser.add_argument("--kept", type=float, default=0.25, help="the share of mismatches that a judge keeps")
    options = parser.parse_args()

    rows = []
    for billions in options.billions:
        one, free = options.target_ms * billions / options.measured_billions, options.free_tokens
        verify = PassCosts((1, free, 2 * free), (one, one, 2 * one))
        for rate in options.acceptance:
            window, lossless = project(verify, options.draft_ms, rate)
            longer, judged = project(verify, options.draft_ms, rate + (1 - rate) * options.kept)
            gains = f"{lossless:.2f}x, window {window}", f"{judged / lossless:.2f}x, window {longer}"
            rows.append([f"{billions:g}B", f"{rate:.0%}", *gains])
    header = ["Target", "Acceptance", "Lossless over plain", f"A judge that keeps {options.kept:.0%}, over lossless"]
    print(f"A projection, not a measurement:\n\n{markdown_table(header, rows)}")


if __name__ == "__main__":
    main()
