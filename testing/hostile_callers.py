"""Abusive clients for the soak test. Each tries to take the server's time or memory from the other clients.

Each function in `CALLERS` takes a server and returns a context manager. The abuse is under way during the `with` block.
The block is given a function that returns True once the caller has no request pending. The caller's own responses
are checked after the block.
"""

import contextlib
import json
import random
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

from api_client import http_client, send_headers, send_without_reading
from serving import scrape, wait_for

PAYLOAD_LIMIT = 2_000_000
# The server under test must accept prompts of this many tokens.
LONG_PROMPT = 20_000


def regex(pattern, max_tokens, **fields):
    """Returns the body of a completion request whose answer must match `pattern`."""
    return {"prompt": "x", "max_tokens": max_tokens, "response_format": {"type": "regex", "value": pattern}} | fields


@contextlib.contextmanager
def sending(server, bodies, statuses, at_once=True):
    """Sends completion requests in the background, and checks afterwards that each got one of `statuses`."""
    with http_client(server) as http, ThreadPoolExecutor(len(bodies) if at_once else 1) as pool:
        headers = {"Content-Type": "application/json"}
        contents = [json.dumps(body, separators=(",", ":")) for body in bodies]
        futures = [pool.submit(http.post, "/v1/completions", content=content, headers=headers) for content in contents]
        yield lambda: all(future.done() for future in futures)
        for future in futures:
            reply = future.result()
            assert reply.status_code in statuses, reply.text[:300]


@contextlib.contextmanager
def holding(connect, count):
    """Opens `count` connections with `connect`, and holds them open during the block."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(connect())
        yield lambda: True


def grammars_that_fill_a_lexer(server):
    """Sends patterns whose lexers gain states with every token."""
    bodies = [regex(r"(\w+ ?){1,500}", tokens) for tokens in (5, 100, 5)]
    bodies += [regex("[a-z ]*[aeiou][a-z ]{20}!", 100, seed=seed) for seed in range(5)]
    return sending(server, bodies, {200}, at_once=False)


def masks_that_explode_late(server):
    """Sends patterns whose grammar masks are cheap for 30 digits, and then very costly."""
    return sending(server, [regex("[0-9]{30}" + "a?b?" * size + "!", 40) for size in (15_000, 60_000)], {200, 500})


def slow_grammars(server):
    bodies = [regex("(ab){100000}", 3)] * 12 + [regex("a?" * (50_000 + number), 3) for number in range(4)]
    return sending(server, bodies, {200, 400})


def large_grammars_with_short_texts(server):
    """Sends patterns of a few characters that compile to large grammars."""
    return sending(server, [regex(f"(ab){{{100_000 + number}}}", 1) for number in range(12)], {200, 400}, at_once=False)


def many_distinct_slow_grammars(server):
    return sending(server, [regex(f"(ab){{{100_100 + number}}}", 1) for number in range(40)], {200, 400})


def a_large_enum_for_many_choices(server):
    generator = random.Random(0)
    schema = {"enum": [f"{generator.getrandbits(64):016x}" for _ in range(24_000)]}
    body = {"prompt": "x", "max_tokens": 2, "n": 128, "response_format": {"type": "json", "value": schema}}
    return sending(server, [body] * 6, {200})


@contextlib.contextmanager
def frozen_grammar_processes_and_a_moved_tokenizer(server):
    """Suspends the grammar workers, so that the shard must replace them while tokenizer.json is missing."""
    with sending(server, [regex("[a-z]{5}", 3)], {200}):
        pass
    tokenizer = server.model / "tokenizer.json"
    moved = shutil.move(tokenizer, tokenizer.with_suffix(".moved"))
    for process in server.shard().children(recursive=True):
        process.suspend()
    with sending(server, [regex("[a-z]{5}", 3), regex("[a-z]{6}", 3)], {200}) as has_ended:
        yield has_ended
    shutil.move(moved, tokenizer)


@contextlib.contextmanager
def many_choices_with_endless_answers(server):
    body = {"prompt": "x", "n": 128, "ignore_eos": True}
    with holding(lambda: send_without_reading(server, "/v1/completions", body), 8) as has_ended:
        wait_for(lambda: scrape(server)["tgi_queue_size"] > 800, "the choices to be queued")
        yield has_ended


def a_long_prompt(server):
    prompt = random.Random(0).choices(range(5, 250), k=LONG_PROMPT)
    return sending(server, [{"prompt": prompt, "max_tokens": 1}], {200})


def a_scored_prompt_for_many_choices(server):
    prompt = random.Random(1).choices(range(5, 250), k=1500)
    return sending(server, [{"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 1, "n": 128}], {200})


def idle_and_half_sent_connections(server):
    def connect():
        connection = socket.create_connection((server.address, server.port))
        # About half of the connections send a request line, and the rest send nothing.
        if connection.fileno() % 2:
            connection.sendall(b"POST /generate HTTP/1.1\r\n")
        return connection

    return holding(connect, 1050)


def bodies_that_stop_one_byte_short(server):
    def connect():
        connection = send_headers(server, "/generate", PAYLOAD_LIMIT)
        with contextlib.suppress(ConnectionError):
            connection.sendall(b" " * (PAYLOAD_LIMIT - 1))
        return connection

    return holding(connect, 300)


def deeply_nested_ignored_fields(server):
    return sending(server, [{"prompt": "x", "max_tokens": 1, "ignored": [[[[[0]]]]] * 199_000}] * 12, {200})


def prompts_far_too_long(server):
    return sending(server, [{"prompt": "a b" * 660_000}] * 12, {400})


CALLERS = [
    grammars_that_fill_a_lexer,
    masks_that_explode_late,
    slow_grammars,
    large_grammars_with_short_texts,
    many_distinct_slow_grammars,
    a_large_enum_for_many_choices,
    frozen_grammar_processes_and_a_moved_tokenizer,
    many_choices_with_endless_answers,
    a_long_prompt,
    a_scored_prompt_for_many_choices,
    idle_and_half_sent_connections,
    bodies_that_stop_one_byte_short,
    deeply_nested_ignored_fields,
    prompts_far_too_long,
]
