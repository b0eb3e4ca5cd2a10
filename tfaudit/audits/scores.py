"""An audit of scores that were computed elsewhere."""

import math

import numpy as np
from numpy.typing import ArrayLike

from tfaudit.audits.evidence import Hits
from tfaudit.audits.results import AuditResult, Scrutiny
from tfaudit.bounds import lower
from tfaudit.errors import require_number


def audit_scores(
    scores_with: ArrayLike,
    scores_without: ArrayLike,
    alpha: float,
    delta: float,
    group_size: int,
    threshold: float | None,
    claimed_epsilon: float | None,
) -> AuditResult:
    if claimed_epsilon is not None:
        require_number("claimed_epsilon", claimed_epsilon, zero=True)
    epsilon = lower.epsilon_lower_bound(
        scores_with, scores_without, alpha, delta, group_size, threshold
    )
    alpha, delta, group_size = float(alpha), float(delta), int(group_size)  # They may be NumPy's.
    with_, without = np.asarray(scores_with, float), np.asarray(scores_without, float)
    perfect = np.ones(len(with_)), np.zeros(len(without))
    used = threshold = None if threshold is None else float(threshold)
    if used is None:
        thresholds, rates = lower.confidence_band(with_, without, alpha)
        used = float(thresholds[lower.epsilon_from_rates(rates, delta, group_size).argmax()])
    counts = lower.count_hits(with_, without, used, alpha)
    ceiling = lower.epsilon_lower_bound(
        *perfect, alpha, delta, group_size, None if threshold is None else 0.5
    )
    out_of_reach = claimed_epsilon is not None and ceiling <= claimed_epsilon
    return AuditResult(
        epsilon_lower=epsilon,
        epsilon_upper=math.inf,
        epsilon_ceiling=ceiling,
        scrutiny=Scrutiny() if out_of_reach else None,
        claimed_epsilon=math.inf if claimed_epsilon is None else float(claimed_epsilon),
        evidence=Hits(
            **counts._asdict(),
            poison_size=group_size,
            threshold=used,
            at_ceiling=counts == counts.perfect(),
            broken_models=int(np.isnan(with_).sum() + np.isnan(without).sum()),
        ),
        curve_based={},
        scores_with=with_.tolist(),
        scores_without=without.tolist(),
        settings={"alpha": alpha, "delta": delta, "group_size": group_size, "threshold": threshold},
    )
