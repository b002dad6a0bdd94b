"""The test harness that runs the real router over a fake shard, which generates the tokens that a test scripts."""

import contextlib
import functools
import json
import os
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from api_client import anthropic_client, http_client, openai_client
from serving import LAUNCHER, Server, free_port
from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.structured_output.compile import compile_grammar, load_tokenizer, next_tokens
from text_generation_server.shard.structured_output.sandbox.messages import GrammarError

ROUTER = LAUNCHER.with_name("text-generation-router")
# Where a script has this in place of a token, the sequence fails.
FAILURE = object()


def write_tokenizer(folder, special=(), added=(), **config):
    """Writes and returns a byte-level BPE tokenizer, with a token for each byte, " London" and any that are given."""
    # Byte-level BPE spells a space as Ġ. Each merge adds the word's next letter.
    word = "ĠLondon"
    merges = [(word[:end], word[end]) for end in range(1, len(word))]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<end>", "<mark>", *special])
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>", **config}))
    return tokenizer


class ScriptedShard:
    """A fake shard: a gRPC server with no model, which replays `script` and records the sequences that it admits."""

    def __init__(self, socket, folder, **info):
        # Every sequence generates these ids, over and over.
        self.script = [0]
        self.admitted = []
        # These fields are added to each reply to a step.
        self.reply_fields = {}
        # The tokens of each sequence that has not been released.
        self.live = {}
        # Steps wait while this is clear.
        self.may_run = threading.Event()
        self.may_run.set()
        # Grammar compilations wait while this is clear.
        self.may_compile = threading.Event()
        self.may_compile.set()
        # The context is so long that an answer with no limit runs until it is cancelled.
        sizes = {"vocab_size": 100_000, "max_positions": 2**31, "block_size": 16, "num_blocks": 2**26}
        self._info_reply = pb.InfoReply(**{"world_size": 1, "max_step_tokens": 4096} | sizes | info)
        self._tokenizer_file = Path(folder) / "tokenizer.json"
        self._prompt_lengths = {}
        self._server = grpc.server(ThreadPoolExecutor(16))
        methods = {
            "Info": grpc.unary_unary_rpc_method_handler(self._info, None, pb.InfoReply.SerializeToString),
            "Compile": grpc.unary_unary_rpc_method_handler(
                self._compile, pb.CompileRequest.FromString, pb.CompileReply.SerializeToString
            ),
            "Step": grpc.stream_stream_rpc_method_handler(
                self._steps, pb.StepRequest.FromString, pb.StepReply.SerializeToString
            ),
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("benthic.Shard", methods)])
        self._server.add_insecure_port(f"unix:{socket}")
        self._server.start()

    def stop(self):
        self._server.stop(grace=None)
        self.may_run.set()
        self.may_compile.set()

    @functools.cached_property
    def grammar_tokenizer(self):
        return load_tokenizer(self._tokenizer_file.read_bytes())

    def matcher(self):
        """Returns a matcher for the latest request's grammar. The script itself ignores grammars."""
        latest = next(admission for admission in reversed(self.admitted) if not admission.HasField("grammar_of"))
        return compile_grammar(self.grammar_tokenizer, latest.sampling.grammar)

    def _compile(self, request, context):
        self.may_compile.wait()
        try:
            next_tokens(self.grammar_tokenizer, compile_grammar(self.grammar_tokenizer, request.grammar))
        except GrammarError as error:
            return pb.CompileReply(error=str(error))
        return pb.CompileReply()

    def _info(self, request, context):
        return self._info_reply

    def _steps(self, steps, context):
        for step in steps:
            for sequence_id in step.released:
                del self.live[sequence_id]
            for admission in step.admitted:
                self.admitted.append(admission)
                self.live[admission.sequence_id] = list(admission.token_ids)
                self._prompt_lengths[admission.sequence_id] = admission.prompt_length
            self.may_run.wait()
            yield pb.StepReply(step_id=step.step_id, results=map(self._run_chunk, step.chunks), **self.reply_fields)

    def _run_chunk(self, chunk):
        result = pb.ChunkResult(sequence_id=chunk.sequence_id)
        tokens = self.live[chunk.sequence_id]
        if chunk.sample:
            num_generated = len(tokens) - self._prompt_lengths[chunk.sequence_id]
            token = self.script[num_generated % len(self.script)]
            if token is FAILURE:
                result.error = "the logits are not finite"
            else:
                tokens.append(token)
                result.sampled.add(id=token, logprob=-1)
        return result


@contextlib.contextmanager
def launch_router(folder, *flags, max_concurrent_requests=128, env=None, output=None, info=None):
    """Starts a router and a scripted shard, and yields both at once. `info` overrides fields of the InfoReply."""
    with tempfile.TemporaryDirectory(prefix="benthic-") as scratch:
        socket = Path(scratch) / "shard"
        port = free_port()
        shard = ScriptedShard(socket, folder, **info or {})
        command = [
            ROUTER,
            "--model-id=scripted",
            f"--model-path={folder}",
            f"--shard-address=unix:{socket}",
            "--hostname=127.0.0.1",
            f"--port={port}",
            f"--max-concurrent-requests={max_concurrent_requests}",
            *flags,
        ]
        router = Server(command, os.environ | (env or {}), port, Path(scratch), cwd=None, output=output)
        try:
            yield router, shard
        finally:
            router.process.send_signal(signal.SIGKILL)
            router.stop()
            shard.stop()
            print(router.log)


@contextlib.contextmanager
def serve_scripted(folder, *flags, **options):
    """Starts a router and a scripted shard, and yields both once the router is ready for requests."""
    with launch_router(folder, *flags, **options) as (router, shard):
        router.wait_until_ready()
        yield router, shard


class ScriptedModel:
    """A router over a scripted shard, together with its tokenizer and API clients."""

    def __init__(self, folder, router, shard, stack):
        self.router = router
        self.shard = shard
        self.tokenizer = Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
        self.http = stack.enter_context(http_client(router))
        self._stack = stack

    @functools.cached_property
    def openai(self):
        return self._stack.enter_context(openai_client(self.router))

    @functools.cached_property
    def anthropic(self):
        return self._stack.enter_context(anthropic_client(self.router))

    def says(self, text):
        """Scripts the shard to generate the text."""
        self.shard.script = self.tokenizer.encode(text).ids

    @property
    def prompt(self):
        """The latest request's prompt, as the shard got it."""
        return self.tokenizer.decode(self.shard.admitted[-1].token_ids, skip_special_tokens=False)

    def allows(self, text):
        """Returns True if the latest request's grammar accepts the text as a whole answer."""
        matcher = self.shard.matcher()
        ids = self.tokenizer.encode(text).ids
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@contextlib.contextmanager
def scripted_model(folder, *flags, **options):
    with serve_scripted(folder, *flags, **options) as (router, shard), contextlib.ExitStack() as stack:
        yield ScriptedModel(folder, router, shard, stack)
