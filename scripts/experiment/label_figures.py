"""Compares judges, free rules and possible remedies on held-out labels, of which there are thousands."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

from judge_generate.evaluation.intervals import bootstrap
from judge_generate.feature_names import FEATURES, SIGNALS, STATES
from judge_generate.mining.store import LabelStore
from judge_generate.training.labels import gather_labels

from . import judges, more_labels

SHARES = (0.1, 0.2, 0.5)
FREE_RULES = {"TopK": "rank", "Margin": "margin", "Divergence": "kl"}
STATE_C = 3e-4  # the maths judge's


@dataclass
class Sample:
    features: dict[str, np.ndarray]
    harm: np.ndarray  # 0 or 1, a share of continuations, or SelfJudge's score negated
    prompts: np.ndarray  # each label's, in a form that is the same in every sample

    @classmethod
    def read(cls, store, examples):
        labels = gather_labels(store, examples, lambda found: [each._replace(important=True) for each in found])
        found = [(search.prompt_id, each) for search in store.searches(len(examples)) for each in search.labels]
        harm = [-label.score if label.important is None else label.important for _, label in found]
        prompts = [str(examples[index].row) for index, _ in found]
        return cls({name: labels.read([name]) for name in FEATURES}, np.array(harm, float), np.array(prompts))

    @classmethod
    def of(cls, trainer):
        trainer.mine()
        return cls.read(LabelStore(trainer.output_dir / "labels"), trainer.train_examples)

    def __getitem__(self, rows):
        return Sample({name: each[rows] for name, each in self.features.items()}, self.harm[rows], self.prompts[rows])

    def __add__(self, other):
        features = {name: np.concatenate([each, other.features[name]]) for name, each in self.features.items()}
        return Sample(features, np.r_[self.harm, other.harm], np.concatenate([self.prompts, other.prompts]))

    def matrix(self, names):
        return np.concatenate([self.features[name] for name in names], axis=1)


def fitted_risks(train, test, names=judges.FEATURES, regress=False):
    matrix = train.matrix(names)
    shrink = np.concatenate([np.full(train.features[n].shape[1], STATE_C**0.5 if n in STATES else 1) for n in names])
    mean, scale = matrix.mean(0), ((matrix.std(0) + 1e-9) / shrink).astype(np.float32)
    inputs, asked = (matrix - mean) / scale, (test.matrix(names) - mean) / scale
    if regress:
        return Ridge().fit(inputs, train.harm).predict(asked)
    # A label that is a share counts once for each class, by weight.
    weights, classes = np.r_[1 - train.harm, train.harm], np.repeat([0, 1], len(inputs))
    used = weights > 0
    head = LogisticRegression(max_iter=1000).fit(np.r_[inputs, inputs][used], classes[used], weights[used])
    return head.decision_function(asked)


def out_of_fold(test, train=None, share=1.0, **options):
    """Each label's risk, from a head fitted on the other prompts of `train`."""
    train, risks = train or test, np.zeros(len(test.harm))
    for _, rows in GroupKFold(5).split(test.harm, groups=test.prompts):
        others = np.random.default_rng(0).permutation(np.setdiff1d(train.prompts, test.prompts[rows]))
        fitted = train[np.isin(train.prompts, others[: round(share * len(others))])]
        risks[rows] = fitted_risks(fitted, test[rows], **options)
    return risks


def let_through(risks, harm, share):
    """Of the harmful mismatches, with the safest `share` of all kept. Tied ones are kept in equal part."""
    _, level = np.unique(risks, return_inverse=True)
    kept, harmed = (np.cumsum(np.bincount(level, each)) for each in (None, harm))
    return float(np.interp(share * len(risks), np.r_[0, kept], np.r_[0, harmed]) / harmed[-1])


def compare(test, predictors):
    """Intervals resample prompts. Ratios are to whichever free rule does best at that share."""
    free = {name: test.features[feature][:, 0] for name, feature in FREE_RULES.items()}
    groups = [np.flatnonzero(test.prompts == each) for each in np.unique(test.prompts)]

    def with_interval(statistic):
        resampled = bootstrap(lambda draw: statistic(np.concatenate([groups[i] for i in draw])), len(groups), 300)
        return [round(each, 4) for each in (statistic(slice(None)), *resampled)]

    def figures(risks):
        def ratio(rows, share):
            best = min(let_through(each[rows], test.harm[rows], share) for each in free.values())
            return let_through(risks[rows], test.harm[rows], share) / best if best else np.nan

        return {
            "auc": with_interval(lambda rows: roc_auc_score(test.harm[rows] > 0.5, risks[rows])),
            "let_through": {share: round(let_through(risks, test.harm, share), 4) for share in SHARES},
            "ratio": {share: with_interval(lambda rows, share=share: ratio(rows, share)) for share in SHARES},
        }

    counts = {"prompts": len(groups), "labels": len(test.harm), "harmful": int((test.harm > 0.5).sum())}
    return {**counts, "predictors": {name: figures(risks) for name, risks in (free | predictors).items()}}


def with_more_continuations(maths, trainer, found):
    """The same labels, but that those with sampled continuations are the share that ended wrong."""
    soft, has_more, votes = maths[slice(None)], np.zeros(len(maths.harm), bool), []
    soft.harm = soft.harm.copy()
    for index, wrong in found.items():
        rows = maths.prompts == str(trainer.train_examples[index].row)
        votes.append(np.c_[maths.harm[rows], wrong])
        soft.harm[rows], has_more[rows] = votes[-1].mean(1), True
    greedy, sampled = np.hsplit(np.concatenate(votes), [1])
    wrong_after = {"harmless": sampled[greedy[:, 0] == 0].mean(), "harmful": sampled[greedy[:, 0] == 1].mean()}
    return soft, has_more, wrong_after


def measure(bench):
    trainer = judges.maths_trainer(bench)
    maths, code, general = map(Sample.of, (trainer, judges.code_trainer(bench), judges.general_trainer(bench)))
    wrong = Sample.read(*more_labels.on_wrong_answers(bench, trainer))
    on_judged = Sample.read(*more_labels.on_judged_output(bench, trainer))
    continuations = more_labels.sampled_continuations(bench, trainer)
    soft, has_more, wrong_after = with_more_continuations(maths, trainer, continuations)

    def self_judge(test):
        return judges.load(bench, "general")(torch.tensor(test.matrix(judges.FEATURES))).numpy()

    def both_judges(test):
        return {"AutoJudge": out_of_fold(test, maths), "SelfJudge": self_judge(test)}

    unseen = ~np.isin(maths.prompts, general.prompts)  # by the general judge
    test = maths[unseen]
    remedies = {
        "a quarter of the prompts": out_of_fold(test, maths, share=0.25),
        "half of the prompts": out_of_fold(test, maths, share=0.5),
        "with the code labels": out_of_fold(test, maths + code),
        "the signals alone": out_of_fold(test, maths, names=SIGNALS),
        "the target's state alone": out_of_fold(test, maths, names=["target_state"]),
        "with the draft's state": out_of_fold(test, maths, names=FEATURES),
        "with changes to wrong answers": out_of_fold(test, maths + wrong),
        "with labels on judged output": out_of_fold(test, maths + on_judged),
        "with several continuations": out_of_fold(test, soft),
        "regression on SelfJudge's score": fitted_risks(general, test, regress=True),
    }
    results = {
        "gsm8k": compare(test, both_judges(test) | remedies),
        "mbpp": compare(code, both_judges(code) | {"AutoJudge on code": out_of_fold(code)}),
        "changes to wrong answers": compare(wrong, both_judges(wrong)),
        "judged output": compare(on_judged, both_judges(on_judged)),
        "several continuations": compare(soft[has_more], both_judges(soft[has_more])) | {"wrong_after": wrong_after},
    }
    bench.save("labels", results)
