import copy
import multiprocessing
import pickle

from virtualflow.core.state.flat_values import LOCAL, Flattener
from virtualflow.core.state.live_answer import LiveAnswer


def test_a_kept_answer_follows_the_chief_and_stays_with_its_worker():
    now = [False]
    settings = copy.deepcopy({"is_main": LiveAnswer(lambda: now[0])})
    assert not settings["is_main"]
    now[0] = True
    assert settings["is_main"]
    assert Flattener(())(settings) == ("dict", [["is_main", LOCAL]])


def test_an_answer_prints_counts_and_pickles_as_a_bool():
    yes = LiveAnswer(lambda: True)
    assert (f"{yes}", 2 * yes, yes in (0, 1, "auto")) == ("True", 2, True)
    assert pickle.loads(pickle.dumps(yes)) is True


def test_a_forked_child_does_not_ask():
    answers = [True]
    yes = LiveAnswer(answers.pop)
    child = multiprocessing.get_context("fork").Process(target=bool, args=[yes])
    child.start()
    child.join(30)
    assert child.exitcode == 0
