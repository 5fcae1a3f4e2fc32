"""A covering array: few cases that together have every pair of values of any two features."""

import itertools
import random

_CANDIDATES = 30


def pairs_in(case):
    """The pairs of a case, which maps features to values. Each is a set of two such items."""
    return set(map(frozenset, itertools.combinations(case.items(), 2)))


def all_pairs(features):
    """`features` maps each feature to its values."""
    return [
        frozenset({(first, one), (second, other)})
        for first, second in itertools.combinations(features, 2)
        for one, other in itertools.product(features[first], features[second])
    ]


def covering_array(features, impossible, seed=0):
    """Cases that have each pair but the `impossible` ones. Greedy, and the same for one seed."""
    draw, cases = random.Random(seed), []
    missing = [pair for pair in all_pairs(features) if pair not in impossible]
    while missing:
        wanted = set(missing)
        candidates = [
            _completed(draw.choice(missing), features, wanted, impossible, draw)
            for _ in range(_CANDIDATES)
        ]
        best = max(filter(None, candidates), key=lambda case: len(pairs_in(case) & wanted))
        cases.append({feature: best[feature] for feature in features})
        missing = [pair for pair in missing if pair not in pairs_in(best)]
    return cases


def _completed(pair, features, wanted, impossible, draw):
    """A case that has `pair` and many `wanted` ones. None at a dead end."""
    case = dict(pair)
    others = [feature for feature in features if feature not in case]
    for feature in draw.sample(others, len(others)):
        gains = {}
        for value in draw.sample(list(features[feature]), len(features[feature])):
            new = {frozenset({(feature, value), item}) for item in case.items()}
            if new.isdisjoint(impossible):
                gains[value] = len(new & wanted)
        if not gains:
            return None
        case[feature] = max(gains, key=gains.get)
    return case
