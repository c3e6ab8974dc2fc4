import itertools

from tests.tiers import cover


def test_a_cover_has_every_value_or_pair_in_few_cases():
    matrix = {case: case for case in itertools.product("abcd", "efg", "hijklmn")}

    once = cover(matrix, 1)
    pairwise = cover(matrix, 2, once)

    assert set().union(*once) == set("abcdefghijklmn")
    pairs = [
        {pair for case in each for pair in itertools.combinations(case, 2)} for each in (pairwise, matrix)
    ]
    assert pairs[0] == pairs[1]
    assert once <= pairwise
    assert len(once) == 7
    assert len(pairwise) < len(matrix) / 2


def test_a_plain_list_of_cases_stays_whole():
    assert (
        cover({name: [name] for name in "abc"}, 2) == cover({name: [name] for name in "abc"}, 1) == set("abc")
    )
