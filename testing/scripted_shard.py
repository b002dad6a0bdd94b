"""The real router in front of a shard that says what a test tells it to, and records what it is asked."""

import contextlib
import json
import os
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from serving import LAUNCHER, Server, free_port
from text_generation_server.shard import shard_pb2 as pb

ROUTER = LAUNCHER.with_name("text-generation-router")
# In a script, makes the sequence fail in place of a token.
FAILURE = object()


def write_tokenizer(folder, **config):
    """Byte-level, with a token for each byte and one for " London". Returns the tokenizer."""
    merges = [(" London"[:end].replace(" ", "Ġ"), " London"[end]) for end in range(1, 7)]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<end>", "<mark>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>", **config}))
    return tokenizer


class ScriptedShard:
    def __init__(self, socket):
        # Every sequence generates these ids, over and over.
        self.script = [0]
        self.admitted = []
        # The tokens of each sequence that has not been released.
        self.live = {}
        # Steps wait while this is clear.
        self.may_run = threading.Event()
        self.may_run.set()
        self._prompt_lengths = {}
        self._server = grpc.server(ThreadPoolExecutor(2))
        methods = {
            "Info": grpc.unary_unary_rpc_method_handler(self._info, None, pb.InfoReply.SerializeToString),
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
def launch_router(folder, *flags, max_concurrent_requests=128):
    """A router that has just been started, and its shard."""
    with tempfile.TemporaryDirectory(prefix="benthic-") as scratch:
        socket, port = Path(scratch) / "shard", free_port()
        shard = ScriptedShard(socket)
        command = [
            *(ROUTER, "--model-id", "scripted", "--model-path", folder, "--shard-address", f"unix:{socket}"),
            *("--hostname", "127.0.0.1", "--port", port, "--max-batch-prefill-tokens", 4096),
            *("--max-concurrent-requests", max_concurrent_requests, *flags),
        ]
        router = Server(command, os.environ, port, Path(scratch), cwd=None)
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
