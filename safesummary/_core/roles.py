"""What a tag measures, as far as the words in its name tell."""

from __future__ import annotations

import re

LOSS = "loss"
GRADIENT = "gradient"
WEIGHT = "weight"
RATE = "rate"
COUNTER = "counter"

# The first that matches holds, so that `gradients/dense/kernel` is no weight.
_WORDS = {
    COUNTER: r"loss.?scale|skipped.?updates|global.?step|per.?sec|/sec",
    GRADIENT: r"grad",
    RATE: r"learning.?rate|(?<![a-z])lr(?![a-z])",
    LOSS: r"loss|cost|objective|xent|cross.?entropy",
    WEIGHT: r"kernel|weight|bias|gamma|beta|embedding|moving_",
}


def of(tag: str) -> str | None:
    return next((role for role, words in _WORDS.items() if re.search(words, tag.lower())), None)
