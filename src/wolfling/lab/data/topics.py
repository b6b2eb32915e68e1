"""Short Penn Treebank sentences on four topics, labelled by a keyword rule."""

import random

TOPICS = {
    "law": """
        appeal appeals attorney attorneys case cases convicted court courts crime criminal
        defendants evidence filed fraud guilty illegal investigation judge judges judicial jury
        justice law laws lawsuit lawsuits lawyer lawyers legal litigation plaintiffs police prison
        prosecutor prosecutors ruled ruling settlement sued suit suits supreme testimony trial
    """,
    "politics": """
        administration bush campaign candidate candidates communist congress congressional
        conservative democracy democrat democratic democrats election elections governor gorbachev
        lawmakers legislation legislative mayor minister parliament party political politicians
        politics reagan rep. republican republicans sen. senate senator thatcher veto vote voters
    """,
    "earnings": """
        dividend dividends earned earnings income loss losses margin margins profit profitable
        profits quarter quarterly revenue revenues third-quarter fourth-quarter
    """,
    "bonds": """
        bond bonds bondholders coupon debentures debt debts high-yield junk maturity maturities
        mortgage mortgages municipal notes treasury treasurys yield yields underwriters rating rated
    """,
}
KEYWORDS = {word: topic for topic, words in enumerate(TOPICS.values()) for word in words.split()}
PLACEHOLDERS = frozenset({"<unk>", "N"})
SHORTEST, LONGEST = 4, 20

Example = tuple[str, int]


def label_topics(sentences: list[list[str]]) -> list[Example]:
    """Return the sentences whose keywords name one topic, without those keywords.

    No sentence comes twice. The topics take turns, so every stretch of the result is balanced.
    """
    topics: dict[str, int] = {}
    for words in sentences:
        named = {KEYWORDS[word] for word in words if word in KEYWORDS}
        rest = [word for word in words if word not in KEYWORDS and word not in PLACEHOLDERS]
        if len(named) == 1 and SHORTEST <= len(rest) <= LONGEST:
            topics.setdefault(" ".join(rest), named.pop())
    examples = list(topics.items())
    random.Random(0).shuffle(examples)
    piles = [[e for e in examples if e[1] == topic] for topic in range(len(TOPICS))]
    return [example for turn in zip(*piles, strict=False) for example in turn]
