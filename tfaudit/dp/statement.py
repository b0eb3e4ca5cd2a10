"""A model's privacy guarantee in plain words."""

import math
import textwrap

from tfaudit.bounds.upper import Spend, epsilon_spent


def privacy_statement(spends: list[Spend], delta: float) -> str:
    epsilon = epsilon_spent(spends, delta)
    if not spends:
        return "This model has not been trained by tfaudit. Nothing is known of its privacy."
    if math.isinf(epsilon):
        return "This model has no privacy guarantee: it was trained with little or no noise."
    runs = "; ".join(
        f"{repeats:,} steps on Poisson samples of rate {rate:.3g}, at noise multiplier {noise:.3g}"
        if rate < 1
        else f"{repeats:,} passes that use each record once, at noise multiplier {noise:.3g}"
        for rate, noise, repeats in spends
    )
    shown = math.ceil(epsilon * 100) / 100
    paragraphs = [
        f"This model's training is (ε = {shown:g}, δ = {delta:g})-differentially private: {runs}.",
        "Covered: the weights, every checkpoint on the way, and all that is computed from them. "
        f"Whether or not one record takes part, any outcome is at most e^{shown:g} times as "
        "likely, plus δ. For one record replaced by another, ε is "
        f"{math.ceil(epsilon_spent(spends, delta, 'replace') * 100) / 100:g}.",
        "Not covered: a person with several records, or a record that occurs twice; the number "
        "of records; validation data; training metrics, if you asked for them; settings, class "
        "weights and preprocessing (such as adapt) that were fitted to the data; any training "
        "outside fit. Noise is pseudorandom floating point, and a run given a seed is private "
        "only while the seed stays secret.",
    ]
    return "\n\n".join(textwrap.fill(paragraph, 88) for paragraph in paragraphs)
