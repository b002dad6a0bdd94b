#!/usr/bin/env python3
"""Compare the decoding speed of a server with --speculate and one without, and print the ratios.

    speculation.py --plain http://127.0.0.1:3000 --speculating http://127.0.0.1:3001

Both must serve the same model, and they take turns. Decoding is timed from the first token to the last.
`repeating` is the best case for n-gram drafts: the model copies a passage greedily. It needs a trained model.
`failing` is the worst case: the model samples among a few tokens, so n-grams often match but their drafts are wrong.
A single round's ratio can be off by 10%: read the median and the spread.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import httpx

NEW_TOKENS = 128
PASSAGE_WORDS = 150


def repeating(generator: random.Random) -> dict[str, object]:
    words = topics["execmodel"].split()
    first = generator.randrange(len(words) - PASSAGE_WORDS)
    passage = words[first : first + PASSAGE_WORDS]
    prompt = f"Original:\n{' '.join(passage)}\n\nAn exact copy:\n{' '.join(passage[:8])}"
    return {"prompt": prompt, "temperature": 0}


def failing(generator: random.Random) -> dict[str, object]:
    token_ids = range(1000, 1012)
    return {
        "prompt": generator.choices(token_ids, k=200),
        "logit_bias": dict.fromkeys(token_ids, 100),
        "temperature": 2,
        # Without this penalty the model would fall into loops, where drafts are accepted.
        "frequency_penalty": 2,
        "seed": generator.getrandbits(32),
    }


# A workload is a function that makes a random request.
Work = Callable[[random.Random], dict[str, object]]
WORK: dict[str, Work] = {"repeating": repeating, "failing": failing}


class Answer(NamedTuple):
    """The text of one completion, and the speed at which it was decoded."""

    text: str
    tokens_per_second: float


def generate(url: str, request: dict[str, object]) -> Answer:
    body = {"model": "tgi", "max_tokens": NEW_TOKENS, "ignore_eos": True, "stream": True, **request}
    text = ""
    token_times = []
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=1800, trust_env=False) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines():
            data = line.removeprefix("data:").strip()
            if line.startswith("data:") and data != "[DONE]":
                token_times.append(time.perf_counter())
                text += json.loads(data)["choices"][0]["text"]
    return Answer(text, (NEW_TOKENS - 1) / (token_times[-1] - token_times[0]))


def race(work: Work, rounds: int, urls: dict[str, str]) -> dict[str, object]:
    answers: dict[str, list[Answer]] = {label: [] for label in urls}
    for index in range(rounds):
        request = work(random.Random(index))
        # The order alternates, so that a drift in the machine's speed favours neither server.
        labels = list(reversed(urls)) if index % 2 else list(urls)
        for label in labels:
            answers[label].append(generate(urls[label], request))
    pairs = list(zip(answers["plain"], answers["speculating"], strict=True))
    ratios = [speculating.tokens_per_second / plain.tokens_per_second for plain, speculating in pairs]
    rates = {label: statistics.median(answer.tokens_per_second for answer in answers[label]) for label in urls}
    return {
        **{label: round(rate, 1) for label, rate in rates.items()},
        "ratio": round(statistics.median(ratios), 3),
        "spread": [round(min(ratios), 2), round(max(ratios), 2)],
        "same_text": all(plain.text == speculating.text for plain, speculating in pairs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--plain", required=True, metavar="URL")
    parser.add_argument("--speculating", required=True, metavar="URL")
    parser.add_argument("--work", nargs="+", choices=list(WORK), default=list(WORK))
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()

    urls = {"plain": args.plain, "speculating": args.speculating}
    for url in urls.values():
        generate(url, failing(random.Random("warm-up")))
    for name in args.work:
        print(json.dumps({"work": name, "unit": "tokens/s", **race(WORK[name], args.rounds, urls)}), flush=True)


if __name__ == "__main__":
    main()
