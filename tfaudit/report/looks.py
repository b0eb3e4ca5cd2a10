"""How each verdict looks. Symbol and words differ too, for readers who see no colour."""

from typing import NamedTuple

from tfaudit.audits import verdicts


class Look(NamedTuple):
    """A verdict's symbol and plain words, with its colour on the page and in a terminal."""

    symbol: str
    words: str
    colour: str
    ansi: int


LOOKS = {
    verdicts.NO_VIOLATION: Look("✓", "Passed", "#15703a", 32),
    verdicts.INCONCLUSIVE: Look("?", "Neither passed nor failed", "#475569", 36),
    verdicts.NOT_AS_CLAIMED: Look("≠", "Failed: not the training that was claimed", "#b45309", 33),
    verdicts.VIOLATION: Look("✗", "Failed: it leaks more than was claimed", "#b3121f", 31),
}
NOTHING_CLAIMED = LOOKS[verdicts.INCONCLUSIVE]._replace(words="Nothing was claimed")
