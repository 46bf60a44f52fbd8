"""Make a reranker's inputs, pairs of a query and a passage, from passages alone."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence

import numpy as np
from scipy import sparse

_SEARCHED_TOGETHER = 4000  # passages, since the search takes quadratic time
_LONGEST_QUERY, _NEAREST = 24, 20  # words, and passages
# What each passage's queries are paired with. A reranker mostly sees what a search has found.
_PARTNERS = ("own", "near", "near", "near", "any")


def from_passages(passages: Sequence[str]) -> list[tuple[str, ...]]:
    """A query is a sentence of a passage. It meets that passage, like ones and a random one."""
    chance, pairs = random.Random(0), list[tuple[str, ...]]()
    for start in range(0, len(passages), _SEARCHED_TOGETHER):
        part = passages[start : start + _SEARCHED_TOGETHER]
        words: dict[str, int] = {}
        counts = _word_counts(part, words)
        rarity = np.log(len(part) / np.maximum((counts > 0).sum(0), 1))
        lengths = np.sqrt(np.maximum(counts.sum(1), 1))
        index = sparse.csr_array(counts.sqrt().multiply(rarity).multiply(1 / lengths[:, None]).T)
        for number, passage in enumerate(part):
            sentences = re.split(r"(?<=[.?!。])\s+", passage)
            for partner in _PARTNERS:
                # The first sentence, like a title, says best what a passage is about.
                place = chance.choice([0, chance.randrange(len(sentences))])
                query = " ".join(sentences[place].split()[: chance.randint(6, _LONGEST_QUERY)])
                if partner == "own":  # mostly without the query, which would give it away
                    rest = " ".join(sentences[:place] + sentences[place + 1 :])
                    other = rest if rest and chance.random() < 0.7 else passage
                elif partner == "near":
                    known = [words[word] for word in {*_words_of(query)} if word in words]
                    scores = index[sorted(known)].sum(0)
                    scores[number] = -1
                    other = part[chance.choice(np.argsort(-scores, kind="stable")[:_NEAREST])]
                else:
                    other = chance.choice(passages)
                pairs.append((query, other))
    return list(dict.fromkeys(pairs))


def _words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _word_counts(texts: Sequence[str], words: dict[str, int]) -> sparse.csr_array:
    """A row for each text. `words` is filled with the columns."""
    found = [[words.setdefault(word, len(words)) for word in _words_of(text)] for text in texts]
    rows = np.repeat(np.arange(len(texts)), [*map(len, found)])
    columns = np.array([column for each in found for column in each], dtype=int)
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), (len(texts), len(words) + 1))
