"""A model's privacy guarantee in plain words."""

import collections
import math
import textwrap

from tfaudit.dp.keras.ledger import Charge
from tfaudit.mechanism.accounting import epsilon_spent
from tfaudit.mechanism.neighbours import REPLACE

_MOST_LISTED = 4


def why_withheld(charges: list[Charge]) -> str | None:
    if reasons := [charge.unknown for charge in charges if charge.unknown]:
        return (
            f"No ε is known for these weights: {'; '.join(reasons)}. If you know what they have "
            "spent on your data, say so: make_private(model, spent=…) takes a private model's "
            "budget() or the DPConfig of a loop of your own, and [] if nothing more was spent."
        )
    return None


def privacy_statement(charges: list[Charge], delta: float, public: list[str]) -> str:
    spends = [charge.spend for charge in charges]
    epsilon = epsilon_spent(spends, delta)
    if not spends:
        return "This model has not been trained by tfaudit. Nothing is known of its privacy."
    if math.isinf(epsilon):
        return "This model has no privacy guarantee: it was trained with little or no noise."
    shown, replaced = (
        math.ceil(value * 100) / 100 if math.isfinite(value) else value
        for value in (epsilon, epsilon_spent(spends, delta, REPLACE))
    )
    neighbours = "Whether or not one record takes part"
    if any(charge.fixed_size for charge in charges):
        neighbours = (
            "Shuffled batches and validation_split depend on each record's place, so this ε is "
            "not for adding or removing a record. It is for blanking one (zero-out): whether one "
            "place holds a record or a blank that adds nothing"
        )
    paragraphs = [
        f"This model's training is (ε = {shown:g}, δ = {delta:g})-differentially private: "
        f"{_steps(charges)}.",
        "Covered: the weights, every checkpoint on the way, and all that is computed from them. "
        f"{neighbours}, any outcome is at most e^{shown:g} times as likely, plus δ. For one "
        f"record replaced by another, ε is {replaced:g}.",
        "Not covered: a person with several records, or a record that occurs twice; the number "
        "of records; validation data; training metrics, if you asked for them; settings, class "
        "weights and preprocessing that were fitted to the data; whatever the starting weights "
        "had learned before. Noise is pseudorandom floating point, and a run given a seed is "
        "private only while the seed stays secret.",
    ]
    if steering := list(dict.fromkeys(c.steered_by for c in charges if c.steered_by)):
        paragraphs.append(
            f"Training was steered by {'; '.join(steering)}. So ε pays for all planned steps, "
            "taken or not. The figures that steered it have no noise: what they chose (when to "
            "stop, which weights to keep, the learning rate) can reveal the records behind them, "
            "and is not covered."
        )
    if public:
        paragraphs.append(f"Declared public, and not covered: {', '.join(public)}.")
    return "\n\n".join(textwrap.fill(paragraph, 88) for paragraph in paragraphs)


def _steps(charges: list[Charge]) -> str:
    by_rate: dict[float, collections.Counter[float]] = collections.defaultdict(collections.Counter)
    for rate, noise, repeats in (charge.spend for charge in charges):
        by_rate[rate][noise] += repeats
    parts = []
    for rate, levels in by_rate.items():
        kind = f"steps on Poisson samples of rate {rate:.3g}"
        kind = kind if rate < 1 else "passes that use each record once"
        listed = [(f"multiplier {noise:.3g}", repeats) for noise, repeats in levels.items()]
        if len(levels) > _MOST_LISTED:
            listed = [(f"multipliers from {min(levels):.3g} to {max(levels):.3g}", levels.total())]
        parts += [f"{repeats:,} {kind}, at noise {noise}" for noise, repeats in listed]
    return "; ".join(parts)
