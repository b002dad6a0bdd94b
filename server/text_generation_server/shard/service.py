"""The gRPC service of proto/shard.proto. Protobuf stops here: the worker sees only plain data."""

import hmac
import os
import threading
import time
import urllib.parse
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

import grpc
from loguru import logger

from text_generation_kernels.moe import ExpertStore
from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.kv_connector.base import KVConnector
from text_generation_server.shard.proto_conversion import reply_to_proto, report_to_proto, step_from_proto
from text_generation_server.shard.settings import ShardEndpoint
from text_generation_server.shard.step import StepInput, StepOutput
from text_generation_server.shard.structured_output.sandbox.messages import GrammarError
from text_generation_server.shard.structured_output.sandbox.processes import WorkerLostError
from text_generation_server.shard.worker import Worker
from text_generation_server.system.errors import StartupError

Input = TypeVar("Input")
Output = TypeVar("Output")

# Every request may hold a thread while its grammar compiles. These are left for the steps and the router's probes.
_SPARE_THREADS = 16
# A flush waits this long for the steps that have arrived, since they may carry stores. A long prefill is not awaited.
_LAST_STEPS_SECONDS = 3


@dataclass(frozen=True, kw_only=True)
class ShardInfo:
    """What a rank tells the router about itself. `InfoReply` in shard.proto defines the fields."""

    rank: int
    world_size: int
    backend: str
    device_type: str
    dtype: str
    quantization: str | None
    vocab_size: int
    max_positions: int
    block_size: int
    num_blocks: int
    window_blocks: int
    num_sliding_window_blocks: int
    max_step_tokens: int
    reads_experts_from_disk: bool
    has_kv_connector: bool


class ShardService:
    """The handlers of the Info, Compile, Step and WatchConnector calls."""

    def __init__(
        self,
        info: ShardInfo,
        worker: Worker,
        expert_store: ExpertStore | None = None,
        connector: KVConnector | None = None,
    ) -> None:
        self._info = pb.InfoReply(**asdict(info))
        self._worker = worker
        self._expert_store = expert_store
        self._connector = connector
        self._checkpoint_error: str | None = None
        self._is_stopping = False
        # The KV cache belongs to one router at a time.
        self._in_use = threading.Lock()

    def info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.InfoReply:
        return self._info

    def compile(self, request: pb.CompileRequest, context: grpc.ServicerContext) -> pb.CompileReply:
        try:
            self._worker.structured_output.sandbox.check(request.grammar, context.add_callback)
        except (WorkerLostError, CancelledError) as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except GrammarError as error:
            return pb.CompileReply(error=str(error))
        return pb.CompileReply()

    def step(self, requests: Iterator[pb.StepRequest], context: grpc.ServicerContext) -> Iterator[pb.StepReply]:
        if not self._in_use.acquire(blocking=False):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "another router is using this shard")
        try:
            # The router's call waits for the headers, which gRPC would otherwise send with the first reply.
            context.send_initial_metadata(())
            steps = ((request.step_id, step_from_proto(request)) for request in requests)
            with closing(overlapped(self._run_step, steps)) as outputs:
                yield from map(reply_to_proto, outputs)
        finally:
            self._worker.release_all()
            if self._connector:
                self._connector.release_all()
            self._in_use.release()

    def watch_connector(
        self, request: pb.WatchConnectorRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ConnectorReport]:
        if self._connector is None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this shard has no KV connector")
        return map(report_to_proto, self._connector.reports(context.is_active))

    def flush(self) -> None:
        """Writes out the connector's pending stores, once the router has gone. No router can use the shard after it."""
        self._is_stopping = True
        self._in_use.acquire(timeout=_LAST_STEPS_SECONDS)
        if self._connector:
            self._connector.flush()

    def _run_step(self, numbered_step: tuple[int, StepInput]) -> StepOutput:
        step_id, step = numbered_step
        if self._checkpoint_error is not None:
            return StepOutput(step_id, checkpoint_error=self._checkpoint_error)
        started = time.perf_counter_ns()
        try:
            if self._connector:
                self._connector.start_step(step)
            results = self._worker.step(step)
        except StartupError as error:
            # A step raises this only for an expert on disk, whose file has changed or whose weights are damaged.
            # The router tells the clients, and stops the server. If this rank exited first, the others would fail in
            # a collective, and hide the cause.
            self._checkpoint_error = str(error).encode(errors="backslashreplace").decode()
            logger.error("{}", self._checkpoint_error)
            return StepOutput(step_id, checkpoint_error=self._checkpoint_error)
        except Exception:
            if self._is_stopping:
                # A rank that has already flushed and exited breaks the collectives. This one has yet to finish.
                threading.Event().wait()
            # A sequence's own failure is in its result. After any other, the KV cache and the ranks may disagree.
            logger.exception("Step {} failed", step_id)
            os._exit(1)
        nanoseconds = time.perf_counter_ns() - started
        return StepOutput(step_id, results, nanoseconds, self._expert_store.stats() if self._expert_store else None)


def overlapped(function: Callable[[Input], Output], inputs: Iterator[Input]) -> Generator[Output, None, None]:
    """Works as `map` does, but on two more threads, which overlaps gRPC's I/O with the forward pass.

    One thread reads the inputs and the other calls `function`. The generator ends, or closes, only once `inputs` has
    ended and `function` has been called on them all.
    """
    input_queue: SimpleQueue[Input | None] = SimpleQueue()
    output_queue: SimpleQueue[Output | None] = SimpleQueue()
    with ThreadPoolExecutor(2, thread_name_prefix="steps") as threads:
        stages = [
            threads.submit(_fill_queue, output_queue, map(function, iter(input_queue.get, None))),
            threads.submit(_fill_queue, input_queue, inputs),
        ]
        yield from iter(output_queue.get, None)
        for stage in stages:
            stage.result()


def _fill_queue(queue: SimpleQueue[Output | None], items: Iterator[Output]) -> None:
    """Puts the items on the queue, and then None to mark the end."""
    try:
        for item in items:
            queue.put(item)
    finally:
        queue.put(None)


class _BearerTokenCheck(grpc.ServerInterceptor):
    """Refuses a call that lacks the router's token, before any of its messages is read."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def intercept_service(self, continuation: Any, handler_call_details: grpc.HandlerCallDetails) -> Any:
        presented = str(dict(handler_call_details.invocation_metadata).get("authorization", ""))
        if hmac.compare_digest(presented.encode(), self._expected):
            return continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(_requests: object, context: grpc.ServicerContext) -> NoReturn:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "this shard serves another router")


def start_server(service: ShardService, endpoint: ShardEndpoint, max_concurrent_requests: int) -> grpc.Server:
    options = [
        # Admissions carry whole prompts, which can be larger than gRPC's default limit.
        ("grpc.max_receive_message_length", -1),
        ("grpc.max_send_message_length", -1),
        # By default gRPC would share its port with any other process of this user.
        ("grpc.so_reuseport", 0),
    ]
    interceptors: list[grpc.ServerInterceptor] = [_BearerTokenCheck(endpoint.token)] if endpoint.token else []
    threads = ThreadPoolExecutor(max_concurrent_requests + _SPARE_THREADS)
    server = grpc.server(threads, interceptors=interceptors, options=options)
    _register(service, server)
    if endpoint.tcp_address:
        if not endpoint.token:
            raise StartupError("A shard listens on TCP only with a token for its router")
        _listen(server, endpoint.tcp_address, "check --master-addr")
    # The Unix socket comes last, since the launcher takes it to mean that the shard is ready.
    _listen(server, f"unix:{urllib.parse.quote(str(endpoint.uds_path))}", "choose another --shard-uds-path")
    server.start()
    return server


def _register(service: ShardService, server: grpc.Server) -> None:
    """Does the job of grpcio-tools' generated stub, which would refuse any grpcio older than its generator."""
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
        "WatchConnector": grpc.unary_stream_rpc_method_handler(
            service.watch_connector, pb.WatchConnectorRequest.FromString, pb.ConnectorReport.SerializeToString
        ),
    }
    name = pb.DESCRIPTOR.services_by_name["Shard"].full_name
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])


def _listen(server: grpc.Server, address: str, advice: str) -> None:
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"Cannot listen on {address}: {advice}") from None
