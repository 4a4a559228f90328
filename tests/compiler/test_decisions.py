from hypothesis import given
from hypothesis import strategies as st

from snell.compiler.decisions import Decisions, FirstOptions

NUMBERS = st.lists(st.integers(0, 9))


@given(NUMBERS.filter(bool), NUMBERS, st.none() | st.floats(0, 1))
def test_heuristics_can_neither_add_an_option_nor_remove_one(legal, likely, shuffled):
    decisions = Decisions(shuffled=shuffled)
    taken = decisions.choose("size", legal, likely)
    offered = decisions.space["size"].ranked if decisions.space else [str(taken)]
    assert sorted(offered) == sorted(map(str, set(legal)))
    if shuffled is None:
        assert taken == FirstOptions().choose("size", legal, likely)


def test_a_record_may_name_an_option_that_the_heuristics_do_not():
    assert Decisions({"size": "3"}).choose("size", range(5), [2, 1]) == 3
    assert Decisions({"size": "7"}).choose("size", range(5), [2, 1]) == 2


def test_the_choices_give_the_same_answers_again_when_a_question_is_asked_twice():
    def answers(decisions):
        return [decisions.choose("size", legal) for legal in ([1, 2, 3], [1, 2], [3, 2, 1])]

    first = Decisions({"size": "3"})
    assert answers(first) == [3, 1, 1] == answers(Decisions(first.choices))
