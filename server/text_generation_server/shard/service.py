"""The gRPC service of proto/shard.proto."""

import hmac
import os
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

import grpc
from loguru import logger

from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.settings import ShardConfig, ShardEndpoint
from text_generation_server.shard.structured_output.sandbox.messages import GrammarError
from text_generation_server.shard.structured_output.sandbox.processes import WorkerLostError
from text_generation_server.shard.structured_output.sandbox.session import Grammars
from text_generation_server.shard.worker import Worker
from text_generation_server.system.errors import StartupError

_SPARE_THREADS = 16


class ShardService:
    def __init__(self, info: pb.InfoReply, grammars: Grammars, new_runner: Callable[[], Worker]) -> None:
        self._info, self._grammars, self._new_runner = info, grammars, new_runner
        # The cache belongs to one router at a time.
        self._in_use = threading.Lock()

    def info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.InfoReply:
        return self._info

    def compile(self, request: pb.CompileRequest, context: grpc.ServicerContext) -> pb.CompileReply:
        try:
            self._grammars.check(request.grammar, context.add_callback)
        except (WorkerLostError, CancelledError) as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except GrammarError as error:
            return pb.CompileReply(error=str(error))
        return pb.CompileReply()

    def step(self, requests: Iterator[pb.StepRequest], context: grpc.ServicerContext) -> Iterator[pb.StepReply]:
        if not self._in_use.acquire(blocking=False):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "another router is using this shard")
        runner = self._new_runner()
        try:
            # The router's call completes on these, which would otherwise wait for the first reply.
            context.send_initial_metadata(())
            yield from overlapped(partial(_run_or_exit, runner), requests)
        finally:
            runner.close()
            self._in_use.release()


def _run_or_exit(runner: Worker, request: pb.StepRequest) -> pb.StepReply:
    started = time.perf_counter_ns()
    try:
        reply = runner.step(request)
    except Exception:
        # A sequence's own failure is in the reply. After any other, the cache and the ranks are out of step.
        logger.exception("Step {} failed", request.step_id)
        os._exit(1)
    reply.compute_nanoseconds = time.perf_counter_ns() - started
    return reply


class _TokenCheck(grpc.ServerInterceptor):
    """Refuses a call on its headers, before any message of it is read."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def intercept_service(self, continuation: Any, handler_call_details: grpc.HandlerCallDetails) -> Any:
        presented = str(dict(handler_call_details.invocation_metadata).get("authorization", ""))
        if hmac.compare_digest(presented.encode(), self._expected):
            return continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(_requests: object, context: grpc.ServicerContext) -> NoReturn:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "this shard serves another router")


def start_server(service: ShardService, config: ShardConfig, endpoint: ShardEndpoint) -> grpc.Server:
    # Admissions carry whole prompts, which can be past gRPC's usual limit.
    options = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
    # By default gRPC would share a port with any other process of this user.
    options.append(("grpc.so_reuseport", 0))
    checks: list[grpc.ServerInterceptor] = [_TokenCheck(endpoint.token)] if endpoint.token else []
    # Every request may be waiting for its grammar, and the steps and the router's probes must not wait behind them.
    threads = ThreadPoolExecutor(config.max_concurrent_requests + _SPARE_THREADS)
    server = grpc.server(threads, interceptors=checks, options=options)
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
    if endpoint.tcp_address:
        if not endpoint.token:
            raise StartupError("A shard listens on TCP only with a token for its router")
        _listen(server, endpoint.tcp_address, "check --master-addr")
    # Last, since the launcher takes this socket to mean that the shard is ready.
    _listen(server, f"unix:{urllib.parse.quote(str(endpoint.uds_path))}", "choose another --shard-uds-path")
    server.start()
    return server


def _listen(server: grpc.Server, address: str, advice: str) -> None:
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"Cannot listen on {address}: {advice}") from None


Request = TypeVar("Request")
Reply = TypeVar("Reply")


def overlapped(run: Callable[[Request], Reply], requests: Iterator[Request]) -> Iterator[Reply]:
    """As `map`, but requests are read and replies are taken while `run` works on another thread.

    It ends or closes only once `requests` has ended and `run` is done with them all.
    """
    waiting: SimpleQueue[Request | None] = SimpleQueue()
    replies: SimpleQueue[Reply | None] = SimpleQueue()
    with ThreadPoolExecutor(2, thread_name_prefix="steps") as threads:
        stages = [
            threads.submit(_pour, map(run, iter(waiting.get, None)), replies),
            threads.submit(_pour, requests, waiting),
        ]
        yield from iter(replies.get, None)
        for stage in stages:
            stage.result()


def _pour(items: Iterator[Reply], queue: SimpleQueue[Reply | None]) -> None:
    try:
        for item in items:
            queue.put(item)
    finally:
        queue.put(None)
