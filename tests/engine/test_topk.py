"""The one search for the k largest, against a stable sort."""

import numpy as np
import pytest

from wolfling.engine.topk import Search, kth_largest, largest

PATTERNS = {
    "normal": lambda x: x,
    "ties": lambda x: (3 * x).round(),
    "zeros": lambda x: x * (x > 2.5),
    "sorted": np.sort,
    "spikes": lambda x: x * 1e4 ** (np.arange(len(x)) % 9 == 0),
    "infinite": lambda x: np.where(x > 2, np.inf, x),
}


def scores(pattern, size):
    x = abs(np.random.default_rng(size).normal(size=size))
    return PATTERNS[pattern](x).astype(np.float32)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_earliest_of_tied_values_are_kept(pattern):
    values = scores(pattern, 300)
    order = np.argsort(-values, kind="stable")
    for k in (0, 1, 2, 30, 299, 300):
        assert np.flatnonzero(largest(values, k)).tolist() == sorted(order[:k])


def test_nan_counts_as_the_largest():
    values = np.array([1, np.nan, np.inf, np.nan, 1])
    kept = [np.flatnonzero(largest(values, k)).tolist() for k in (1, 3, 4)]
    assert kept == [[1], [1, 2, 3], [0, 1, 2, 3]]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("sampled", [slice(None, None, 71), slice(500), slice(0)])
def test_the_search_is_exact_however_bad_its_sample(pattern, sampled):
    values = scores(pattern, 90_000)
    descending, search = -np.sort(-values), Search(len(values))
    for k in (1, 100, 9_000, 9_001, 89_999):
        search.begin(k, values[sampled])
        for _ in range(60):
            low, high = search.bounds()
            above, inside = (values > high).sum(), values[(values >= low) & (values <= high)]
            if search.observe(above, len(inside)):
                break
        else:
            pytest.fail("the search does not end")
        threshold = 0 if search.is_zero else kth_largest(inside, k - above).threshold
        assert threshold == descending[k - 1]
        search.remember(threshold)
