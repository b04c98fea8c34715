"""Slow restatements of the methods, with no cache and none of the product's code."""

import math

import torch
from tiny import greedy, uncached
from torch.distributions import Categorical, kl_divergence


def features_of(model, draft, prefix, token):
    """Every feature of `token` drafted after `prefix`."""
    target_logits, target_states = uncached(model, [*prefix, token])
    draft_logits, draft_states = uncached(draft, [*prefix, token])
    p, q = Categorical(logits=target_logits[-2].cpu()), Categorical(logits=draft_logits[-2].cpu())
    signals = [
        (p.probs.max() / p.probs[token]).log().item(),
        math.log(p.probs.argsort(descending=True).tolist().index(token) + 1),
        p.entropy().item(),
        kl_divergence(p, q).item(),
        q.probs[token].item(),
    ]
    return torch.cat([target_states[-1].cpu(), draft_states[-1].cpu(), torch.tensor(signals)])


def next_token(model, tokens):
    return uncached(model, tokens)[0][-1].argmax().item()


def judge_decoding(model, draft, judge, prompt, max_new_tokens, window, eos=None):
    """Returns the tokens, the judged positions, and the counts of rounds, drafted tokens and accepted tokens."""
    tokens, judged, rounds, drafted, accepted = list(prompt), [], 0, 0, 0
    limit = len(prompt) + max_new_tokens

    def ended():
        return len(tokens) == limit or (len(tokens) > len(prompt) and tokens[-1] == eos)

    while not ended():
        rounds += 1
        size = min(window, limit - len(tokens) - 1)
        drafted += size
        for _ in range(size):
            guess, wanted = next_token(draft, tokens), next_token(model, tokens)
            if guess != wanted:
                standardised = (features_of(model, draft, tokens, guess) - judge.mean) / judge.scale
                risk = 1 / (1 + math.exp(-(standardised @ judge.weight + judge.bias)))
                unlikely = uncached(model, tokens)[0][-1].softmax(-1)[guess] <= 1e-4
                if risk >= judge.threshold or unlikely or {guess, wanted} & {eos, *judge.config.strict_tokens}:
                    break
                judged.append(len(tokens) - len(prompt))
            tokens.append(guess)
            accepted += 1
            if ended():
                break
        if not ended():
            tokens.append(next_token(model, tokens))
    return tokens, tuple(judged), rounds, drafted, accepted


def autojudge(model, draft, prompt, max_new_tokens, answer_of, eos):
    """The paper's search. Returns (position, target token, draft token, important) and the features, for each label."""
    limit = len(prompt) + max_new_tokens
    tokens = greedy(model, prompt, limit)
    answer = answer_of(tokens[len(prompt) :])
    labels, features = [], []
    index = len(prompt)
    while answer is not None and index < len(tokens):
        guess = next_token(draft, tokens[:index])
        if guess != tokens[index]:
            swapped = [*tokens[:index], guess]
            swapped = swapped if guess == eos else greedy(model, swapped, limit)
            important = answer_of(swapped[len(prompt) :]) != answer
            labels.append((index - len(prompt), tokens[index], guess, important))
            features.append(features_of(model, draft, tokens[:index], guess))
            if not important:
                tokens = swapped
        index += 1
    return labels, features


def selfjudge(model, draft, prompt, max_new_tokens, suffix_length):
    """The paper's score, a term at a time. Returns (position, target token, draft token, score) for each mismatch."""

    def log_p(token, context):
        return uncached(model, context)[0][-1].double().log_softmax(-1)[token].item()

    y = greedy(model, prompt, len(prompt) + max_new_tokens)
    labels = []
    for i in range(len(prompt), len(y)):
        if (z := next_token(draft, y[:i])) != y[i]:
            score = log_p(z, y[:i]) - log_p(y[i], y[:i])
            for k in range(1, min(suffix_length, len(y) - 1 - i) + 1):
                score += log_p(y[i + k], [*y[:i], z, *y[i + 1 : i + k]]) - log_p(y[i + k], y[: i + k])
            labels.append((i - len(prompt), y[i], z, score))
    return labels
