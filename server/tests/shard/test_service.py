"""The gRPC service's overlapped I/O, and its conversions to and from protobuf."""

import threading
from dataclasses import fields
from unittest.mock import Mock

import pytest
from loguru import logger

from text_generation_kernels.moe import ExpertCacheStats
from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.kv_connector.reports import ConnectorReport, ConnectorStats, LoadResult
from text_generation_server.shard.proto_conversion import reply_to_proto, report_to_proto, step_from_proto
from text_generation_server.shard.sampling.params import LogprobsMode, SamplingParams
from text_generation_server.shard.service import ShardInfo, ShardService, overlapped
from text_generation_server.shard.step import (
    Admission,
    ChunkResult,
    KeyedBlock,
    KVTransfers,
    Load,
    ScheduledChunk,
    StepInput,
    StepOutput,
    Store,
    Token,
    TopLogprob,
)
from text_generation_server.system.errors import CheckpointChangedError

INFO = ShardInfo(**{field.name: getattr(pb.InfoReply(), field.name) for field in fields(ShardInfo)})


def test_the_next_request_runs_before_the_last_reply_is_taken():
    second_ran = threading.Event()

    def run(request):
        if request == 2:
            second_ran.set()
        return -request

    replies = overlapped(run, iter([1, 2, 3]))
    assert next(replies) == -1
    assert second_ran.wait(300)
    assert list(replies) == [-2, -3]


def test_a_broken_call_is_raised_after_its_replies():
    def requests():
        yield 1
        raise ConnectionError

    replies = overlapped(str, requests())
    assert next(replies) == "1"
    with pytest.raises(ConnectionError):
        next(replies)


def test_nothing_runs_once_it_is_closed():
    ran = []
    replies = overlapped(lambda request: ran.append(request) or request, iter(range(100)))
    next(replies)
    replies.close()
    assert len(ran) == 100


@pytest.mark.parametrize(
    ("plain_fields", "message"),
    [
        (Admission._fields, pb.Admission),
        (ScheduledChunk._fields, pb.Chunk),
        (Token._fields, pb.Token),
        (StepOutput._fields, pb.StepReply),
        (KVTransfers._fields, pb.KvTransfers),
        (KeyedBlock._fields, pb.KeyedBlock),
        (Store._fields, pb.Store),
        (Load._fields, pb.Load),
        (ConnectorReport._fields, pb.ConnectorReport),
        ([field.name for field in fields(ConnectorStats)], pb.ConnectorStats),
        (ExpertCacheStats._fields, pb.ExpertCacheStats),
        ([field.name for field in fields(SamplingParams)], pb.SamplingParams),
        ([field.name for field in fields(ChunkResult)], pb.ChunkResult),
        ([field.name for field in fields(ShardInfo)], pb.InfoReply),
    ],
)
def test_the_plain_data_has_every_field_of_its_message(plain_fields, message):
    assert set(plain_fields) == set(message.DESCRIPTOR.fields_by_name)


def test_every_field_of_a_step_reaches_the_worker():
    sampling = {field.name: index for index, field in enumerate(fields(SamplingParams), start=1)}
    sampling |= {"logit_bias": {7: 0.5}, "grammar": "start: /a/", "end_token_ids": [1, 2]}
    sampling |= {"allowed_token_ids": [3], "bad_words": [[4, 5]]}
    on_the_wire = sampling | {"logprobs": pb.LOGPROBS_PROCESSED, "bad_words": [{"token_ids": [4, 5]}]}
    admission = {"sequence_id": 3, "token_ids": [4, 5], "prompt_length": 1, "grammar_of": 0}
    chunk = ScheduledChunk(3, 4, 5, [6], [7], dropped_blocks=8, sample=True, score_prompt=True, max_drafts=9)
    request = pb.StepRequest(
        released=[1],
        admitted=[admission | {"sampling": on_the_wire}, {"sequence_id": 4}],
        chunks=[chunk._asdict()],
    )
    params = SamplingParams(**sampling | {"logprobs": LogprobsMode.PROCESSED})
    defaults = SamplingParams(end_token_ids=[], allowed_token_ids=[], bad_words=[])
    admitted = [Admission(**admission, sampling=params), Admission(4, [], 0, defaults)]
    assert step_from_proto(request) == StepInput([1], admitted, [chunk])


def test_every_field_of_a_result_reaches_the_router():
    results = [ChunkResult(1, [Token(2, -0.5, [TopLogprob(3, -0.25)])], [Token(4)], "it failed", True), ChunkResult(5)]
    first = {
        "sequence_id": 1,
        "prompt": [{"id": 2, "logprob": -0.5, "top": [{"id": 3, "logprob": -0.25}]}],
        "sampled": [{"id": 4}],
        "error": "it failed",
        "mask_is_late": True,
    }
    expected = pb.StepReply(step_id=6, results=[first, {"sequence_id": 5}], compute_nanoseconds=7)
    assert reply_to_proto(StepOutput(6, results, 7)) == expected


def test_every_field_of_the_connectors_messages_is_converted():
    block = KeyedBlock(b"key", True, 2, 3)
    stores = [{"sequence_id": 4, "block": block._asdict(), "is_new": True}]
    loads = [{"load_id": 5, "sequence_id": 6, "blocks": [block._asdict()]}]
    request = pb.StepRequest(transfers={"discarded": [b"old"], "stores": stores, "loads": loads})
    assert step_from_proto(request).transfers == KVTransfers([b"old"], [Store(4, block, True)], [Load(5, 6, [block])])

    report = report_to_proto(ConnectorReport([b"a"], [b"b"], [LoadResult(1, 2)], ConnectorStats(read=3)))
    results = [{"load_id": 1, "num_loaded": 2}]
    assert report == pb.ConnectorReport(added=[b"a"], removed=[b"b"], loads=results, stats={"read": 3})


def test_each_reply_has_the_expert_stores_totals():
    stats = ExpertCacheStats(1, 2, 3, 4, 5)
    service = ShardService(INFO, Mock(step=lambda _: []), Mock(stats=lambda: stats))
    [reply] = service.step(iter([pb.StepRequest()]), Mock())
    assert reply.expert_cache == pb.ExpertCacheStats(**stats._asdict())


def test_a_changed_checkpoint_is_logged_once_with_no_traceback_and_no_more_steps_run():
    worker = Mock()
    worker.step.side_effect = CheckpointChangedError("caf\udce9.gguf has changed")
    lines = []
    sink = logger.add(lines.append, format="{message}")
    replies = list(ShardService(INFO, worker).step(iter([pb.StepRequest(), pb.StepRequest(step_id=1)]), Mock()))
    logger.remove(sink)
    message = r"caf\udce9.gguf has changed"
    assert replies == [pb.StepReply(step_id=step_id, checkpoint_error=message) for step_id in (0, 1)]
    assert lines == [f"{message}\n"]
    assert worker.step.call_count == 1
