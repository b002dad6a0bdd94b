"""The real router in front of a shard that says what a test tells it to, and records what it is asked."""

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
# In a script, makes the sequence fail in place of a token.
FAILURE = object()


def write_tokenizer(folder, special=(), added=(), **config):
    """Byte-level, with a token for each byte, one for " London", and any that are given. Returns the tokenizer."""
    merges = [(" London"[:end].replace(" ", "Ġ"), " London"[end]) for end in range(1, 7)]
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
    def __init__(self, socket, folder):
        # Every sequence generates these ids, over and over.
        self.script = [0]
        self.admitted = []
        # The tokens of each sequence that has not been released.
        self.live = {}
        # Steps wait while this is clear.
        self.may_run = threading.Event()
        self.may_run.set()
        # The same for grammars.
        self.may_compile = threading.Event()
        self.may_compile.set()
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
        """For the grammar of the latest request, which scripts are not held to."""
        first = next(admission for admission in reversed(self.admitted) if not admission.HasField("grammar_of"))
        return compile_grammar(self.grammar_tokenizer, first.sampling.grammar)

    def _compile(self, request, context):
        self.may_compile.wait()
        try:
            next_tokens(self.grammar_tokenizer, compile_grammar(self.grammar_tokenizer, request.grammar))
        except GrammarError as error:
            return pb.CompileReply(error=str(error))
        return pb.CompileReply()

    def _info(self, request, context):
        # So long a context that an answer with no limit runs until it is cancelled.
        return pb.InfoReply(world_size=1, vocab_size=100_000, max_positions=2**31, block_size=16, num_blocks=2**26)

    def _steps(self, steps, context):
        for step in steps:
            for sequence_id in step.released:
                del self.live[sequence_id]
            for admission in step.admitted:
                self.admitted.append(admission)
                self.live[admission.sequence_id] = list(admission.token_ids)
                self._prompt_lengths[admission.sequence_id] = admission.prompt_length
            self.may_run.wait()
            yield pb.StepReply(step_id=step.step_id, results=map(self._run, step.chunks))

    def _run(self, chunk):
        result = pb.ChunkResult(sequence_id=chunk.sequence_id)
        tokens = self.live[chunk.sequence_id]
        if chunk.sample:
            token = self.script[(len(tokens) - self._prompt_lengths[chunk.sequence_id]) % len(self.script)]
            if token is FAILURE:
                result.error = "the logits are not finite"
            else:
                tokens.append(token)
                result.sampled.add(id=token, logprob=-1)
        return result


@contextlib.contextmanager
def launch_router(folder, *flags, max_concurrent_requests=128, env=None, output=None):
    """A router that has just been started, and its shard."""
    with tempfile.TemporaryDirectory(prefix="benthic-") as scratch:
        socket, port = Path(scratch) / "shard", free_port()
        shard = ScriptedShard(socket, folder)
        command = [
            *(ROUTER, "--model-id", "scripted", "--model-path", folder, "--shard-address", f"unix:{socket}"),
            *("--hostname", "127.0.0.1", "--port", port, "--max-batch-prefill-tokens", 4096),
            *("--max-concurrent-requests", max_concurrent_requests, *flags),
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
    """A router that is ready for requests at its `url`, and its shard."""
    with launch_router(folder, *flags, **options) as (router, shard):
        router.wait_until_ready()
        yield router, shard


class ScriptedModel:
    """A router with its shard, its tokenizer, and clients for it."""

    def __init__(self, folder, router, shard, stack):
        self.router, self.shard = router, shard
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
        self.shard.script = self.tokenizer.encode(text).ids

    @property
    def prompt(self):
        """That of the latest request."""
        return self.tokenizer.decode(self.shard.admitted[-1].token_ids, skip_special_tokens=False)

    def allows(self, text):
        """Whether the latest request's grammar takes the text as a whole answer."""
        matcher, ids = self.shard.matcher(), self.tokenizer.encode(text).ids
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@contextlib.contextmanager
def scripted_model(folder, *flags, **options):
    with serve_scripted(folder, *flags, **options) as (router, shard), contextlib.ExitStack() as stack:
        yield ScriptedModel(folder, router, shard, stack)
