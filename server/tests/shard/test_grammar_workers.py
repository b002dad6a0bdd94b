"""The bounds on a grammar's time and memory, and what other requests see of one that passes them."""

import contextlib
import json
import random
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from huggingface_hub import hf_hub_download

from lanes import occupied
from references import SMOLLM2
from serving import TIMEOUT, is_running, wait_for
from text_generation_server.shard.structured_output.compile import compile_grammar, load_tokenizer, next_tokens
from text_generation_server.shard.structured_output.sandbox import pool, processes
from text_generation_server.shard.structured_output.sandbox.lanes import Lane
from text_generation_server.shard.structured_output.sandbox.messages import GrammarError
from text_generation_server.shard.structured_output.sandbox.session import GrammarSandbox, GrammarSession
from tiny_models import write_llama

TAKES_MINUTES = f"start: /{'a?' * 50_000}/"


@pytest.fixture(scope="module")
def tokenizer_bytes():
    """A real one, since a mask's cost grows with the vocabulary."""
    return Path(hf_hub_download(SMOLLM2, "tokenizer.json")).read_bytes()


@pytest.fixture(scope="module")
def grammars(tokenizer_bytes):
    return GrammarSandbox(tokenizer_bytes)


def walk(grammars, lark, count, seed=0, between=lambda: None):
    """Random tokens that the grammar allows, and the mask after the last."""
    session, generator, tokens = GrammarSession(grammars, lark), random.Random(seed), []
    sequence = session.add_sequence()
    try:
        while True:
            mask = session.request_mask(sequence, tokens).result(TIMEOUT)
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask.bits, np.uint8), bitorder="little"))
            if len(tokens) == count or not allowed.size:
                return tokens, mask
            tokens.append(int(generator.choice(allowed)))
            between()
    finally:
        session.remove_sequence(sequence)


def fork_server(grammars):
    return psutil.Process(grammars.server._running[0].pid)


def workers(grammars):
    return list(filter(is_running, fork_server(grammars).children()))


def chain_of_references(length):
    links = {f"a{index}": {"type": "array", "items": {"$ref": f"#/$defs/a{index + 1}"}} for index in range(length)}
    return json.dumps({"$ref": "#/$defs/a0", "$defs": {**links, f"a{length}": {}}})


@pytest.mark.parametrize(
    ("lark", "reason"),
    [
        pytest.param("start: /(/", "unclosed group", id="malformed"),
        pytest.param("start: %json false", "Unsatisfiable", id="impossible"),
        pytest.param(f"start: /{'(' * 5000}a{')' * 5000}/", "invalid regex", id="quoted-in-the-error"),
        pytest.param(f"start: %json {chain_of_references(10_000)}", "too deeply nested", id="overflows-the-stack"),
        pytest.param(TAKES_MINUTES, "too complex", id="takes-minutes"),
    ],
)
def test_a_bad_grammar_is_refused_briefly_and_remembered_and_the_next_one_works(grammars, lark, reason):
    with pytest.raises(GrammarError, match=reason) as refusal:
        grammars.check(lark)
    assert len(str(refusal.value)) < 700
    with occupied(grammars), pytest.raises(GrammarError, match=reason):
        grammars.check(lark)
    grammars.check(f"start: /{len(lark)}/")


@pytest.mark.parametrize("regex", [r"(\w+ ?){1,500}", "[a-z ]*[aeiou][a-z ]{20}!"])
def test_what_earlier_answers_left_in_the_lexer_changes_no_later_one(grammars, tokenizer_bytes, regex):
    lark, tokenizer = f"start: /{regex}/", load_tokenizer(tokenizer_bytes)
    for seed, count in enumerate([5, 100, 100, 5]):
        tokens, mask = walk(grammars, lark, count, seed)
        alone = compile_grammar(tokenizer, lark)
        alone.consume_tokens(tokens)
        assert (len(tokens), mask) == (count, next_tokens(tokenizer, alone))


def test_a_mask_that_passes_a_bound_late_in_an_answer_fails_only_that_answer(grammars):
    lark = f"start: /[0-9]{{30}}{'a?b?' * 60_000}!/"
    grammars.check(lark)
    with pytest.raises(GrammarError, match="too complex"):
        walk(grammars, lark, 40)
    assert len(walk(grammars, lark, 5)[0]) == 5


def test_a_worker_cannot_allocate_past_its_limit(tokenizer_bytes, monkeypatch):
    monkeypatch.setattr(processes, "MAX_WORKER_BYTES", 4_000_000)
    with pytest.raises(GrammarError, match="over 4 MB of memory"):
        walk(GrammarSandbox(tokenizer_bytes), f"start: /[0-9]{'a?b?' * 15_000}!/", 3)


def test_cheap_grammars_do_not_wait_for_slow_ones_and_a_check_can_be_cancelled(grammars):
    cancellers = SimpleQueue()
    with ThreadPoolExecutor() as threads, occupied(grammars, [Lane.SLOW, Lane.SLOWEST]):
        slow = [threads.submit(grammars.check, f"{TAKES_MINUTES} /{index}/", cancellers.put) for index in range(4)]
        cancels = [cancellers.get() for _ in slow]
        assert len(walk(grammars, "start: /[a-z ]{200}/", 5)[0]) == 5
        for cancel in cancels:
            cancel()
        assert all(isinstance(check.exception(TIMEOUT), CancelledError) for check in slow)


def test_a_running_answer_does_not_wait_for_any_new_grammar(grammars):
    with contextlib.ExitStack() as stack:
        once_running = cache(lambda: stack.enter_context(occupied(grammars, [Lane.TRIAL, Lane.SLOW, Lane.SLOWEST])))
        assert len(walk(grammars, "start: /[0-9]{20}/", 10, between=once_running)[0]) == 10


def test_a_new_worker_catches_up_with_a_long_answer(tmp_path):
    small, lark = (write_llama(tmp_path) / "tokenizer.json").read_bytes(), r"start: /(\w+ ?){1,500}/"
    tokens, mask = walk(GrammarSandbox(small), lark, 900)
    resumed = GrammarSession(GrammarSandbox(small), lark)
    assert (len(tokens), resumed.request_mask(resumed.add_sequence(), tokens).result(TIMEOUT)) == (900, mask)


def test_few_workers_are_kept_for_later_requests(grammars):
    for index in range(3 * pool.MAX_SPARE_WORKERS):
        grammars.check(f"start: /a{{{index + 1}}}/")
    wait_for(lambda: len(workers(grammars)) <= pool.MAX_SPARE_WORKERS, "the spare workers to be closed")


def test_past_the_pools_bytes_the_oldest_spare_and_the_largest_owned_workers_are_closed():
    resting, closed = pool.GrammarWorkerPool(), []
    for owner, megabytes in enumerate([40, 40, 100, 100, 250, 50, 60]):
        resting.put_back(owner, SimpleNamespace(allocated_bytes=megabytes * 10**6, close=partial(closed.append, owner)))
        if owner < 3:
            resting.release(owner, bytes(owner))
    assert closed == [0, 2, 4]


@pytest.mark.parametrize("harm", [psutil.Process.kill, psutil.Process.suspend])
def test_an_answer_outlives_processes_that_die_or_freeze(tokenizer_bytes, monkeypatch, harm):
    monkeypatch.setattr(processes, "_REPLY_TIMEOUT_SECONDS", 1)
    grammars, lark = GrammarSandbox(tokenizer_bytes), "start: /[a-z]{1,9}( [0-9]{1,9})*/"
    expected, harmed = walk(grammars, lark, 4), []

    def harm_all_once():
        if not harmed:
            harmed.extend([*workers(grammars), fork_server(grammars)])
            for process in harmed:
                harm(process)

    assert walk(grammars, lark, 4, between=harm_all_once) == expected
