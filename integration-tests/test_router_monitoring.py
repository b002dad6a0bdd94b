"""The scheduler's metrics as Prometheus scrapes them, and the traces as an OpenTelemetry collector receives them."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from api_client import events, http_client
from scripted_shard import FAILURE, serve_scripted, write_tokenizer
from serving import free_port, scrape, wait_for

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
# This prompt fills two and a half of the scripted shard's blocks.
REQUEST = {"inputs": "s3cr3t, " * 5, "parameters": {"max_new_tokens": 4}}


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


def test_the_manuals_series_all_exist_before_any_request(folder):
    manual = (Path(__file__).parents[1] / "docs/monitoring.md").read_text()
    with serve_scripted(folder) as (router, _), http_client(router) as http:
        exported = re.findall(r"^# TYPE (\S+)", http.get("/metrics").text, re.MULTILINE)
    assert set(exported) == set(re.findall(r"`((?:tgi|benthic)_\w+)`", manual))


def test_steps_tokens_and_blocks_are_counted(folder):
    with serve_scripted(folder, "--no-overlap") as (router, shard), http_client(router) as http:
        for _ in range(2):
            http.post("/generate", json=REQUEST).raise_for_status()
        wait_for(lambda: not shard.live, "the sequences to be released")
        expected = {
            'tgi_batch_inference_count{method="prefill"}': 2,
            'tgi_batch_inference_success{method="decode"}': 6,
            'tgi_batch_inference_failure{method="decode"}': 0,
            'tgi_batch_forward_duration_count{method="prefill"}': 2,
            'tgi_batch_decode_duration_count{method="decode"}': 6,
            'tgi_batch_filter_duration_count{method="decode"}': 6,
            'tgi_batch_next_size_bucket{le="1"}': 2,
            'tgi_batch_concat{reason="chunking"}': 0,
            "tgi_batch_max_total_tokens": 2**30,
            "tgi_batch_current_max_tokens": 0,
            "benthic_prompt_tokens_total": 80,
            "benthic_prefix_hit_tokens_total": 32,
            "benthic_generated_tokens_total": 8,
            "benthic_time_to_first_token_seconds_count": 2,
            "benthic_inter_token_latency_seconds_count": 6,
            'benthic_cache_blocks{state="cached"}': 2,
            'benthic_cache_blocks{state="free"}': 2**26 - 2,
        }
        metrics = scrape(router)
        assert {series: metrics[series] for series in expected} == expected

        with http.stream("POST", "/generate_stream", json={"inputs": "x"}) as endless:
            running = events(endless)
            next(running)
            http.post("/generate", json=REQUEST).raise_for_status()
            metrics = scrape(router)
        assert metrics['tgi_batch_concat{reason="chunking"}'] == 1
        assert metrics['tgi_batch_concat_duration_count{method="decode"}'] == 1
        assert metrics["tgi_batch_current_max_tokens"] == 16 * metrics['benthic_cache_blocks{state="held"}'] > 0


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    """An OTLP collector that keeps each trace span with the name of its service."""

    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for batch in request.resource_spans:
            service = attributes(batch.resource)["service.name"]
            self.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@contextlib.contextmanager
def collecting():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}", collector.spans
    finally:
        server.stop(None)


def attributes(owner):
    return {entry.key: getattr(entry.value, entry.value.WhichOneof("value")) for entry in owner.attributes}


def test_a_callers_trace_continues_through_the_router_and_the_shard(folder):
    with (
        collecting() as (endpoint, spans),
        serve_scripted(folder, "--otlp-endpoint", endpoint, "--no-overlap") as (router, shard),
        http_client(router) as http,
    ):
        for sampled in ("01", "00"):
            headers = {"traceparent": f"00-{TRACE}-{PARENT}-{sampled}"}
            http.post("/generate_stream", json=REQUEST, headers=headers).raise_for_status()
        http.get("/health").raise_for_status()
        shard.script = [FAILURE]
        assert http.post("/generate", json=REQUEST, headers={"traceparent": "nonsense"}).status_code == 424
        # The router exports its remaining spans as it exits.
        router.drain()

    continued = [(service, span) for service, span in spans if span.trace_id.hex() == TRACE]
    names = {span.span_id.hex(): span.name for _, span in continued} | {PARENT: "caller"}
    assert sorted((span.name, names[span.parent_span_id.hex()], service) for service, span in continued) == [
        ("POST /generate_stream", "caller", "text-generation-inference.router"),
        ("decode", "generation", "text-generation-inference.server"),
        ("generation", "POST /generate_stream", "text-generation-inference.router"),
        ("prefill", "generation", "text-generation-inference.server"),
        ("queue", "generation", "text-generation-inference.router"),
        ("validation", "POST /generate_stream", "text-generation-inference.router"),
    ]
    named = {span.name: span for _, span in continued}
    assert attributes(named["generation"])["gen_ai.usage.output_tokens"] == 4
    assert attributes(named["decode"])["benthic.steps"] == 3
    assert named["POST /generate_stream"].end_time_unix_nano >= named["generation"].end_time_unix_nano

    failed = {span.name: span for _, span in spans if span.trace_id.hex() != TRACE}
    assert failed.keys() == {"POST /generate", "validation", "generation", "queue", "prefill"}
    assert "not finite" in failed["generation"].status.message
    assert "s3cr3t" not in str(spans)


def test_a_collector_that_is_down_harms_nothing_and_its_key_is_not_logged(folder):
    flags = "--otlp-endpoint", f"http://127.0.0.1:{free_port()}"
    env = {"LOG_LEVEL": "trace", "OTEL_EXPORTER_OTLP_HEADERS": "key=hunter2", "BENTHIC_SHARD_TOKEN": "hunter2"}
    with serve_scripted(folder, *flags, env=env) as (router, _), http_client(router) as http:
        assert http.post("/generate", json=REQUEST).json() == {"generated_text": "!!!!"}
        router.drain()
    assert "hunter2" not in router.log
