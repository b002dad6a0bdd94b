"""Drafts from a checkpoint's MTP layer: that they are the layer's, and that they never change an answer."""

import shutil

import pytest
import torch

from local_shard import BACKENDS, LocalShard
from oracle import DraftOracle, random_ids, write_fp8_twins
from references import ABSENT, SHARED
from simulated_graphs import SimulatedGraphs
from text_generation_server.commands.quantize.command import convert
from text_generation_server.commands.quantize.options import Options, Scheme, Target
from text_generation_server.shard.sampling.base import SamplerTask
from text_generation_server.shard.spec_decode import mtp
from text_generation_server.shard.startup import initialize
from text_generation_server.shard.step import Admission, ScheduledChunk, StepInput
from text_generation_server.system.errors import StartupError
from tiny_models import SPECIAL_TOKENS, V32, edit_config, read_tensors, write_accurate_mtp, write_tensors
from triton_backends import needs_triton, triton_backend

REFERENCE = SHARED / "reference/tiny-deepseek-v32"
MTP = "model.layers.1."
PROMPT = random_ids(60)
# Such text does not repeat itself, so no draft comes from n-gram look-up.
SAMPLED = {"temperature": 1, "seed": 3}
# Drafts know nothing of a grammar, so this steers them to what it allows.
PRINTABLE = range(len(SPECIAL_TOKENS), len(SPECIAL_TOKENS) + 94)


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    return write_accurate_mtp(tmp_path_factory.mktemp("v3"))


@pytest.fixture(scope="module")
def v32(tmp_path_factory):
    return write_accurate_mtp(tmp_path_factory.mktemp("v32"), **V32)


@pytest.fixture
def reference():
    return REFERENCE if REFERENCE.exists() else pytest.skip(ABSENT)


def edited(folder, tmp_path, changes):
    """A copy with other tensors. None removes one."""
    copy = shutil.copytree(folder, tmp_path / "edited")
    write_tensors(copy, {name: x for name, x in (read_tensors(folder) | changes).items() if x is not None})
    return copy


def answers(shard, **sampling):
    results = shard.run([PROMPT, PROMPT[:1], PROMPT[10:]], new_tokens=20, chunks=[60, 1, 7], **sampling)
    return [(result.prompt, result.sampled, result.error) for result in results]


def assert_drafts_match_the_oracle(folder, backend, monkeypatch, prompts, chunks, new_tokens):
    monkeypatch.setattr(mtp, "_INITIAL_ACCEPTANCE_RATE", 1)
    shard, oracle = LocalShard(folder, backend, speculate=3), DraftOracle(folder)
    mtp_proposer, _ = shard.worker.speculator.proposers
    seen, sample = [], shard.worker.sampler.sample

    def note_drafting(logits, inputs):
        for row, sequence, _, task, _ in inputs:
            if task is SamplerTask.DRAFT:
                earlier_drafts = mtp_proposer._drafts[sequence].tokens
                seen.append((list(sequence.tokens), list(earlier_drafts), logits.tensor[row].cpu().clone()))
        return sample(logits, inputs)

    monkeypatch.setattr(shard.worker.sampler, "sample", note_drafting)
    shard.run(prompts, new_tokens, chunks, **SAMPLED)
    assert {len(earlier_drafts) for _, earlier_drafts, _ in seen} == {0, 1, 2}
    for tokens, earlier_drafts, logits in seen:
        torch.testing.assert_close(logits, oracle.logits(tokens, earlier_drafts), rtol=0, atol=1e-4)
    return shard


@pytest.mark.parametrize(
    ("model", "backend"), [("v3", "reference"), ("v3", "cpu"), ("v32", "cpu"), ("reference", "cpu")]
)
def test_drafts_are_those_of_transformers_decoder_layer(request, monkeypatch, model, backend):
    folder = request.getfixturevalue(model)
    # The first crosses into a new block, and the second is still in its prompt meanwhile.
    shard = assert_drafts_match_the_oracle(folder, backend, monkeypatch, [PROMPT, PROMPT[10:]], [60, 17], 7)
    assert shard.num_accepted_drafts or model == "reference"


class TestOnTriton:
    pytestmark = needs_triton

    @pytest.mark.parametrize("settings", [{}, V32 | {"index_topk": 8, "index_head_dim": 16}], ids=["v3", "v3.2"])
    def test_drafts_are_the_same_from_graphs_and_sampled_on_the_device(self, tmp_path, monkeypatch, settings):
        def with_graphs(dtype):
            backend = triton_backend(dtype)
            backend.graphs = backend.graphs or SimulatedGraphs()
            return backend

        monkeypatch.setitem(BACKENDS, "triton", with_graphs)
        monkeypatch.setattr(initialize, "CPU_GRAPH_SIZES", range(1, 5))
        # Small, for the interpreter.
        attention = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 24, "kv_lora_rank": 48}
        heads = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
        widths = {"hidden_size": 64, "moe_intermediate_size": 32, "max_position_embeddings": 64, "rope_scaling": None}
        folder = write_accurate_mtp(tmp_path, **settings, **attention, **heads, **widths)
        assert assert_drafts_match_the_oracle(folder, "triton", monkeypatch, [PROMPT[:30]], None, 7).num_accepted_drafts


@pytest.mark.parametrize("model", ["v3", "v32"])
@pytest.mark.parametrize(
    "sampling",
    [
        {},
        SAMPLED,
        SAMPLED | {"top_p": 0.9, "frequency_penalty": 0.5, "repetition_penalty": 1.3, "logit_bias": {7: 3}},
        SAMPLED
        | {"grammar": "start: /[ -~]{12}[0-9]{30}/", "logit_bias": dict.fromkeys(PRINTABLE, 3), "end_token_ids": [1]},
    ],
    ids=["greedy", "sampled", "with penalties", "with a grammar"],
)
def test_accepted_drafts_change_no_bit_of_the_answer(request, model, sampling):
    folder = request.getfixturevalue(model)
    plain, drafting = (LocalShard(folder, "cpu", torch.bfloat16, "fp8", speculate=count) for count in (0, 3))
    assert answers(drafting, top_logprobs=2, **sampling) == answers(plain, top_logprobs=2, **sampling)
    assert drafting.num_accepted_drafts > (15 if sampling == SAMPLED else 0)


@pytest.mark.parametrize("scheme", ["fp8-block", "int8", "mxfp4"])
def test_a_checkpoint_that_we_quantized_still_drafts(tmp_path, scheme):
    source = write_accurate_mtp(tmp_path / "source", hidden_size=160, moe_intermediate_size=64, q_lora_rank=64, **V32)
    convert(Options(source=str(source), out=str(tmp_path / "out"), target=Target.choose(Scheme(scheme), None, None)))
    plain, drafting = (LocalShard(tmp_path / "out", speculate=count) for count in (0, 3))
    assert answers(drafting, **SAMPLED) == answers(plain, **SAMPLED)
    assert drafting.num_accepted_drafts > 15


def test_the_format_of_the_layer_has_no_say_in_how_the_model_is_held(v3, tmp_path):
    """As where the layer was grafted on from DeepSeek's FP8 release."""
    grafted, _ = write_fp8_twins(v3, tmp_path / "grafted", tmp_path / "f32", keep=["layers.0."])
    drafting = LocalShard(grafted, quantize="fp8", speculate=3)
    assert answers(drafting, **SAMPLED) == answers(LocalShard(grafted, quantize="fp8"), **SAMPLED)
    assert drafting.num_accepted_drafts > 15


def test_a_layer_that_gives_nan_only_makes_no_drafts(v3, tmp_path):
    shard = LocalShard(edited(v3, tmp_path, {f"{MTP}hnorm.weight": torch.full([168], torch.nan)}), speculate=3)
    assert answers(shard, **SAMPLED) == answers(LocalShard(v3), **SAMPLED)
    assert not shard.num_accepted_drafts


def test_a_block_that_ends_a_scored_prompt_can_be_drafted_from(v3):
    """No token follows its last row. The cache starts as NaN, so there would be no draft if that was not written."""
    worker = LocalShard(v3, speculate=1).worker
    admission = Admission(sequence_id=0, token_ids=PROMPT[:32], prompt_length=32)
    worker.step(
        StepInput(
            admitted=[admission],
            chunks=[ScheduledChunk(sequence_id=0, start=0, length=32, new_blocks=[5], score_prompt=True)],
        )
    )
    admission = Admission(sequence_id=0, token_ids=PROMPT[:40], prompt_length=40)
    chunk = ScheduledChunk(sequence_id=0, start=32, length=8, new_blocks=[5, 6], sample=True)
    worker.step(StepInput(released=[0], admitted=[admission], chunks=[chunk]))
    mtp_proposer, _ = worker.speculator.proposers
    assert mtp_proposer.acceptance_probs(worker._sequences[0], max_drafts=1)


def test_the_layer_takes_memory_only_when_it_is_asked_for_and_stored(v32, tmp_path):
    stripped = edited(v32, tmp_path, {name: None for name in read_tensors(v32) if MTP in name})
    shards = LocalShard(v32), LocalShard(stripped, speculate=3), LocalShard(v32, speculate=3)
    assert [(bool(shard.model.draft_model), len(shard.kv_cache.draft_layers)) for shard in shards] == [
        (False, 0),
        (False, 0),
        (True, 1),
    ]


def test_the_copies_of_the_vocabulary_and_any_further_layers_are_not_needed(v3, tmp_path):
    changes = {f"{MTP}embed_tokens.weight": None, f"{MTP}shared_head.head.weight": None}
    folder = edited(v3, tmp_path, changes | {"model.layers.2.enorm.weight": torch.ones(1)})
    edit_config(folder, num_nextn_predict_layers=2)
    assert LocalShard(folder, speculate=1).model.draft_model


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("hnorm.weight", None), ("eh_proj.weight", torch.ones(168, 168)), ("e_proj.weight", torch.ones(168, 168))],
    ids=["missing", "misshapen", "stray"],
)
def test_a_damaged_layer_is_refused_by_name_if_it_would_be_used(v3, tmp_path, name, tensor):
    folder = edited(v3, tmp_path, {MTP + name: tensor})
    LocalShard(folder)
    with pytest.raises(StartupError, match=f"--speculate cannot use .* {MTP}{name}"):
        LocalShard(folder, speculate=1)
