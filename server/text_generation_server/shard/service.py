"""The gRPC service of proto/shard.proto."""

import os
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from loguru import logger

from text_generation_server.errors import StartupError
from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.constraints import Constraints
from text_generation_server.shard.matchers import GrammarError
from text_generation_server.shard.runner import Runner


class ShardService:
    def __init__(self, info: pb.InfoReply, constraints: Constraints, new_runner: Callable[[], Runner]) -> None:
        self._info, self._constraints, self._new_runner = info, constraints, new_runner
        # The cache belongs to one router at a time.
        self._in_use = threading.Lock()

    def info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.InfoReply:
        return self._info

    def compile(self, request: pb.CompileRequest, context: grpc.ServicerContext) -> pb.CompileReply:
        try:
            # It may have waited for a thread until its sender left.
            if context.is_active():
                self._constraints.prepare(request.grammar)
        except GrammarError as error:
            return pb.CompileReply(error=str(error))
        return pb.CompileReply()

    def step(self, requests: Iterator[pb.StepRequest], context: grpc.ServicerContext) -> Iterator[pb.StepReply]:
        if not self._in_use.acquire(blocking=False):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "another router is using this shard")
        try:
            # The router's call completes on these, which would otherwise wait for the first reply.
            context.send_initial_metadata(())
            runner = self._new_runner()
            for request in requests:
                yield _run_or_exit(runner, request)
        finally:
            self._in_use.release()


def _run_or_exit(runner: Runner, request: pb.StepRequest) -> pb.StepReply:
    try:
        return runner.step(request)
    except Exception:
        # A sequence's own failure is in the reply. After any other, the cache and the ranks are out of step.
        logger.exception("Step {} failed", request.step_id)
        os._exit(1)


def start_server(service: ShardService, socket: Path) -> grpc.Server:
    # Admissions carry whole prompts, which can be past gRPC's usual limit.
    options = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
    server = grpc.server(ThreadPoolExecutor(max_workers=16), options=options)
    methods: dict[str, grpc.RpcMethodHandler] = {  # type: ignore[type-arg]
        "Info": grpc.unary_unary_rpc_method_handler(
            service.info, pb.InfoRequest.FromString, pb.InfoReply.SerializeToString
        ),
        "Compile": grpc.unary_unary_rpc_method_handler(
            service.compile, pb.CompileRequest.FromString, pb.CompileReply.SerializeToString
        ),
        "Step": grpc.stream_stream_rpc_method_handler(
            service.step, pb.StepRequest.FromString, pb.StepReply.SerializeToString
        ),
    }
    name = pb.DESCRIPTOR.services_by_name["Shard"].full_name
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])
    try:
        server.add_insecure_port(f"unix:{urllib.parse.quote(str(socket))}")
    except RuntimeError:
        raise StartupError(f"Cannot listen on {socket}: choose another --shard-uds-path") from None
    server.start()
    return server
