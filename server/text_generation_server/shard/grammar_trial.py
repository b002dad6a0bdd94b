"""Tries each new grammar in a process of its own, as some overflow llguidance's stack or keep it busy for minutes."""

import contextlib
import json
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from llguidance import LLTokenizer

from text_generation_server.shard.matchers import GrammarError, compile_grammar, load_tokenizer, next_tokens

# Processor time, so that the verdict does not depend on the load.
_MOST_SECONDS = 2.0
# Masks are computed within a step, which every request waits for.
_MOST_SECONDS_A_TOKEN = 0.25
_WALKED_TOKENS = 24
# Less than any thread of the shard has.
_STACK_BYTES = 1 << 20


class Trials:
    """The process starts with the first trial, and ends when this one does, as its input closes."""

    def __init__(self, tokenizer_file: Path) -> None:
        self._command = [sys.executable, "-P", "-m", __name__, str(tokenizer_file)]
        self._process: subprocess.Popen[str] | None = None
        self._turn = threading.Lock()

    def check(self, lark: str) -> None:
        with self._turn:
            if self._process is None or self._process.poll() is not None:
                self._process = subprocess.Popen(
                    self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
                )
            process = self._process
            assert process.stdin
            assert process.stdout
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(lark), file=process.stdin, flush=True)
            if not (verdict := process.stdout.readline()):
                if process.wait() == -signal.SIGPROF:
                    raise GrammarError(f"it is too complex: trying it took over {_MOST_SECONDS:g} s")
                raise GrammarError("it is too large or too deeply nested to compile")
        if reason := json.loads(verdict):
            raise GrammarError(reason)


def _walk(tokenizer: LLTokenizer, lark: str) -> None:
    """Compiles the grammar, and follows it for some tokens."""
    matcher, generator = compile_grammar(tokenizer, lark), random.Random(0)
    for _ in range(_WALKED_TOKENS):
        started = time.thread_time()
        (allowed,) = np.nonzero(next_tokens(tokenizer, matcher, tokenizer.vocab_size))
        if time.thread_time() - started > _MOST_SECONDS_A_TOKEN:
            raise GrammarError(f"it is too complex: one token took over {_MOST_SECONDS_A_TOKEN:g} s")
        if not allowed.size:
            return
        matcher.consume_token(int(allowed[generator.randrange(allowed.size)]))


def _serve(tokenizer_file: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tokenizer = load_tokenizer(tokenizer_file)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as small_stack:
        for line in sys.stdin:
            # Nothing handles the signal, so it ends the process even inside native code.
            signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
            error = small_stack.submit(_walk, tokenizer, json.loads(line)).exception()
            print(json.dumps(error and str(error)), flush=True)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
