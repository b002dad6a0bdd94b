"""The code of the sandbox's processes: a fork server that loads the tokenizer once, and the workers that it forks."""

import gc
import os
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import NoReturn

import psutil
from llguidance import LLMatcher, LLTokenizer

from text_generation_server.shard.structured_output.compile import (
    catch_up,
    compile_grammar,
    load_tokenizer,
    next_tokens,
)
from text_generation_server.shard.structured_output.sandbox.messages import (
    GrammarError,
    MaskJob,
    MaskReply,
    TokenBitmask,
    receive,
    send,
)


def _serve_forks(control: socket.socket) -> None:
    """Serves the shard's commands: a pid asks to reap that worker, and None and then a socket ask to fork one."""
    file_bytes, max_bytes = receive(control)
    try:
        tokenizer = load_tokenizer(file_bytes)
    except GrammarError as error:
        send(control, error)
        return
    del file_bytes
    send(control, None)
    # A worker's first collection would otherwise copy every page that holds an object.
    gc.freeze()
    while True:
        if pid := receive(control):
            send(control, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            continue
        _, (descriptor,), _, _ = socket.recv_fds(control, 1, 1)
        with socket.socket(fileno=descriptor) as connection:
            if not (pid := os.fork()):
                control.close()
                _run_worker(connection, tokenizer, max_bytes)
        send(control, pid)


def _run_worker(connection: socket.socket, tokenizer: LLTokenizer, max_bytes: int) -> NoReturn:
    try:
        # Rust prints a backtrace when it runs out of memory, and the log should not fill with a caller's mistakes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        _serve_jobs(connection, tokenizer, max_bytes)
    except MemoryError:
        # Rust aborts when it runs out of memory, and the shard tells the cause by that signal.
        os.abort()
    finally:
        os._exit(0)


def _serve_jobs(connection: socket.socket, tokenizer: LLTokenizer, max_bytes: int) -> None:
    process = psutil.Process()
    inherited = process.memory_info().vms
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Setting the limit fails under a lower one, and on macOS.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (inherited + max_bytes, inherited + max_bytes))
    fresh: LLMatcher | None = None
    matchers: dict[int, LLMatcher] = {}
    while True:
        job: MaskJob = receive(connection)
        started = time.process_time()
        # Nothing handles the signal, so it ends the process even inside native code.
        signal.setitimer(signal.ITIMER_PROF, job.max_seconds)
        try:
            fresh = fresh or compile_grammar(tokenizer, job.lark or "")
        except GrammarError as error:
            send(connection, MaskReply(error, num_consumed=0, seconds=0, mask_seconds=0, allocated_bytes=0))
            return
        for sequence in job.ended:
            del matchers[sequence]
        if job.sequence not in matchers:
            matchers[job.sequence] = fresh.deep_copy()
        # The rest of the time is for the slice that is under way, and for the mask.
        num_consumed = catch_up(matchers[job.sequence], job.tokens, started + job.max_seconds / 4)
        caught_up = time.process_time()
        outcome: TokenBitmask | GrammarError | None
        try:
            outcome = next_tokens(tokenizer, matchers[job.sequence]) if num_consumed == len(job.tokens) else None
        except GrammarError as error:
            outcome = error
        signal.setitimer(signal.ITIMER_PROF, 0)
        ended = time.process_time()
        allocated_bytes = process.memory_info().vms - inherited
        send(connection, MaskReply(outcome, num_consumed, ended - started, ended - caught_up, allocated_bytes))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The fork server ends with the shard, whose end of the socket then closes.
    with suppress(OSError):
        _serve_forks(socket.socket(fileno=int(sys.argv[1])))
