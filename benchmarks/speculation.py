#!/usr/bin/env python3
"""Race a server with --speculate against one without, turn by turn, and print the ratios.

    speculation.py --plain http://127.0.0.1:3000 --speculating http://127.0.0.1:3001

Both must serve the same model. Decoding is timed from the first token to the last.
`repeating` has the model copy a passage, greedily, so it takes a trained model.
`failing` samples at random among a few tokens: most pairs have occurred before, and few go on as they did.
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


def repeating(generator: random.Random) -> dict[str, object]:
    words = topics["execmodel"].split()
    first = generator.randrange(len(words) - 150)
    passage = words[first : first + 150]
    prompt = f"Original:\n{' '.join(passage)}\n\nAn exact copy:\n{' '.join(passage[:8])}"
    return {"prompt": prompt, "temperature": 0}


def failing(generator: random.Random) -> dict[str, object]:
    few = range(1000, 1012)
    return {
        "prompt": generator.choices(few, k=200),
        "logit_bias": dict.fromkeys(few, 100),
        "temperature": 2,
        # Or the model would fall into loops, where drafts succeed.
        "frequency_penalty": 2,
        "seed": generator.getrandbits(32),
    }


Work = Callable[[random.Random], dict[str, object]]
WORK: dict[str, Work] = {"repeating": repeating, "failing": failing}


class Answer(NamedTuple):
    text: str
    tokens_per_second: float


def generate(url: str, request: dict[str, object]) -> Answer:
    body = {"model": "tgi", "max_tokens": NEW_TOKENS, "ignore_eos": True, "stream": True, **request}
    text, arrivals = "", []
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=1800, trust_env=False) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines():
            if line.startswith("data:") and line[5:].strip() != "[DONE]":
                arrivals.append(time.perf_counter())
                text += json.loads(line[5:])["choices"][0]["text"]
    return Answer(text, (NEW_TOKENS - 1) / (arrivals[-1] - arrivals[0]))


def race(work: Work, rounds: int, urls: dict[str, str]) -> dict[str, object]:
    answers: dict[str, list[Answer]] = {label: [] for label in urls}
    for done in range(rounds):
        request = work(random.Random(done))
        for label in list(urls)[:: -1 if done % 2 else 1]:
            answers[label].append(generate(urls[label], request))
    pairs = list(zip(answers["plain"], answers["speculating"], strict=True))
    ratios = sorted(speculating.tokens_per_second / plain.tokens_per_second for plain, speculating in pairs)
    return {
        **{label: round(statistics.median(one.tokens_per_second for one in answers[label]), 1) for label in urls},
        "ratio": round(statistics.median(ratios), 3),
        "spread": [round(ratios[0], 2), round(ratios[-1], 2)],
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
