"""Conversions between the protobuf messages and the plain data of the worker and the KV connector."""

from dataclasses import asdict

from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.kv_connector.reports import ConnectorReport
from text_generation_server.shard.sampling.params import LogprobsMode, SamplingParams
from text_generation_server.shard.step import (
    Admission,
    KeyedBlock,
    KVTransfers,
    Load,
    ScheduledChunk,
    StepInput,
    StepOutput,
    Store,
    Token,
)

_LOGPROBS_MODES = {
    pb.LOGPROBS_NONE: LogprobsMode.NONE,
    pb.LOGPROBS_RAW: LogprobsMode.RAW,
    pb.LOGPROBS_PROCESSED: LogprobsMode.PROCESSED,
}


def step_from_proto(request: pb.StepRequest) -> StepInput:
    # Slicing a repeated field makes a list, more quickly than iterating over it does.
    return StepInput(
        released=request.released[:],
        admitted=[_admission(admission) for admission in request.admitted[:]],
        chunks=[_chunk(chunk) for chunk in request.chunks[:]],
        transfers=_transfers(request.transfers) if request.HasField("transfers") else None,
    )


def reply_to_proto(output: StepOutput) -> pb.StepReply:
    reply = pb.StepReply(
        step_id=output.step_id,
        compute_nanoseconds=output.compute_nanoseconds,
        expert_cache=output.expert_cache._asdict() if output.expert_cache else None,
        checkpoint_error=output.checkpoint_error,
    )
    for result in output.results:
        # This runs in every step, and filling a message in place is quicker than copying its parts into it.
        message = reply.results.add()
        message.sequence_id = result.sequence_id
        message.mask_is_late = result.mask_is_late
        if result.error is not None:
            message.error = result.error
        for token in result.prompt:
            _fill_token(message.prompt.add(), token)
        for token in result.sampled:
            _fill_token(message.sampled.add(), token)
    return reply


def report_to_proto(report: ConnectorReport) -> pb.ConnectorReport:
    loads = [result._asdict() for result in report.loads]
    return pb.ConnectorReport(added=report.added, removed=report.removed, loads=loads, stats=asdict(report.stats))


def _transfers(transfers: pb.KvTransfers) -> KVTransfers:
    return KVTransfers(
        discarded=transfers.discarded[:],
        stores=[Store(store.sequence_id, _keyed_block(store.block), store.is_new) for store in transfers.stores],
        loads=[Load(load.load_id, load.sequence_id, list(map(_keyed_block, load.blocks))) for load in transfers.loads],
    )


def _keyed_block(block: pb.KeyedBlock) -> KeyedBlock:
    return KeyedBlock(block.key, block.is_sliding_window, block.block_id, block.table_index)


def _admission(admission: pb.Admission) -> Admission:
    return Admission(
        sequence_id=admission.sequence_id,
        token_ids=list(admission.token_ids),
        prompt_length=admission.prompt_length,
        sampling=_sampling_params(admission.sampling),
        grammar_of=admission.grammar_of if admission.HasField("grammar_of") else None,
    )


def _sampling_params(params: pb.SamplingParams) -> SamplingParams:
    return SamplingParams(
        logit_bias=dict(params.logit_bias),
        repetition_penalty=params.repetition_penalty,
        relative_frequency_penalty=params.relative_frequency_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        grammar=params.grammar,
        min_tokens=params.min_tokens,
        end_token_ids=list(params.end_token_ids),
        allowed_token_ids=list(params.allowed_token_ids),
        bad_words=[list(word.token_ids) for word in params.bad_words],
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        typical_p=params.typical_p,
        min_p=params.min_p,
        seed=params.seed,
        logprobs=_LOGPROBS_MODES[params.logprobs],
        top_logprobs=params.top_logprobs,
    )


def _chunk(chunk: pb.Chunk) -> ScheduledChunk:
    return ScheduledChunk(
        sequence_id=chunk.sequence_id,
        start=chunk.start,
        length=chunk.length,
        new_blocks=chunk.new_blocks[:],
        new_sliding_window_blocks=chunk.new_sliding_window_blocks[:],
        dropped_blocks=chunk.dropped_blocks,
        sample=chunk.sample,
        score_prompt=chunk.score_prompt,
        max_drafts=chunk.max_drafts,
    )


def _fill_token(message: pb.Token, token: Token) -> None:
    message.id = token.id
    message.logprob = token.logprob
    for candidate in token.top:
        message.top.add(id=candidate.id, logprob=candidate.logprob)
