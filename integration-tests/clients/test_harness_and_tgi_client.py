"""lm-evaluation-harness and TGI's Python client work against a server of a real model."""

import asyncio
import json
import re

import pytest

from references import SMOLLM2
from serving import serve

pytestmark = pytest.mark.clients

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a large fish", "海"], "answer": 0},
    {"question": "The capital of France is a city. " * 8 + "Ice is", "choices": ["hot", "cold"], "answer": 1},
    {"question": "1, 2, 3,", "choices": ["4, 5", "9"], "answer": 0},
]


@pytest.fixture(scope="module")
def server():
    with serve(SMOLLM2, "--dtype", "float32", "--enable-prefill-logprobs") as server:
        yield server


def test_the_harness_scores_as_it_does_through_transformers(server, tmp_path):
    import lm_eval
    from lm_eval.tasks import TaskManager

    (data := tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }

    def evaluate(kind, **arguments):
        manager = TaskManager(include_defaults=False)
        options = {"tasks": [dict(task)], "task_manager": manager, "batch_size": 4, "device": "cpu"}
        results = lm_eval.simple_evaluate(kind, arguments, bootstrap_iters=0, **options)
        scores = [score for sample in results["samples"]["questions"] for score in sample["filtered_resps"]]
        return results["results"]["questions"]["acc,none"], *zip(*scores, strict=True)

    accuracy, logprobs, are_greedy = evaluate(
        "local-completions", model=SMOLLM2, base_url=f"{server.url}/v1/completions"
    )
    expected = evaluate("hf", pretrained=SMOLLM2, dtype="float32")
    assert (accuracy, logprobs, are_greedy) == (expected[0], pytest.approx(expected[1], abs=1e-3), expected[2])
    assert set(are_greedy) == {True, False}


def test_tgis_python_client(server):
    from text_generation import AsyncClient, Client, errors, types

    client = Client(server.url, timeout=120)
    reply = client.generate("1, 2, 3,", max_new_tokens=3, decoder_input_details=True, top_n_tokens=2)
    assert (reply.generated_text, reply.details.finish_reason) == (" 4,", types.FinishReason.Length)
    assert "".join(token.text for token in reply.details.prefill) == "1, 2, 3,"
    assert [len(top) for top in reply.details.top_tokens] == [2] * 3
    assert len(client.generate("Once", max_new_tokens=2, do_sample=True, best_of=2).details.best_of_sequences) == 1
    digits = types.Grammar(type=types.GrammarType.Regex, value=r"\d{3}")
    assert re.fullmatch(digits.value, client.generate("Once", grammar=digits).generated_text)
    with pytest.raises(errors.ValidationError, match="must be <="):
        client.generate("a " * 9000)

    async def last_event():
        stream = AsyncClient(server.url, timeout=120).generate_stream("1, 2, 3,", stop_sequences=["5"])
        return [event async for event in stream][-1]

    for last in (list(client.generate_stream("1, 2, 3,", stop_sequences=["5"]))[-1], asyncio.run(last_event())):
        assert (last.generated_text, last.details.finish_reason) == (" 4, 5", types.FinishReason.StopSequence)

    question = [types.Message(role="user", content="What is the capital of France?")]
    assert "Paris" in client.chat(question, temperature=0, max_tokens=10).choices[0].message.content
