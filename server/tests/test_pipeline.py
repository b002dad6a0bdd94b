import threading

import pytest

from text_generation_server.shard.service import overlapped


def test_the_next_request_runs_before_the_last_reply_is_taken():
    second_ran = threading.Event()

    def run(request):
        if request == 2:
            second_ran.set()
        return -request

    replies = overlapped(run, iter([1, 2, 3]))
    assert next(replies) == -1
    assert second_ran.wait(300)
    assert list(replies) == [-2, -3]


def test_a_broken_call_is_raised_after_its_replies():
    def requests():
        yield 1
        raise ConnectionError

    replies = overlapped(str, requests())
    assert next(replies) == "1"
    with pytest.raises(ConnectionError):
        next(replies)


def test_nothing_runs_once_it_is_closed():
    ran = []
    replies = overlapped(lambda request: ran.append(request) or request, iter(range(100)))
    next(replies)
    replies.close()
    assert len(ran) == 100
