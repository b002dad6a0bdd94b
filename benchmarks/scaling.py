#!/usr/bin/env python3
"""Check that a running server's cost grows no faster than the job.

    scaling.py --url http://127.0.0.1:3000

Prints the time of ten times the prompt, the requests and the output, each over that of the small job, and then the
longest pause in a running stream while a long prompt arrives, beside the time of that prompt.
"""

import argparse
import asyncio
import json
import statistics
import time
from dataclasses import replace
from itertools import pairwise

import httpx
from race import Server, Work

JOBS = {
    "prompt": Work(streams=1, prompt=400, new=1, timed="whole", rounds=3),
    "streams": Work(streams=8, prompt=32, new=32, timed="whole", rounds=3),
    "new": Work(streams=1, prompt=32, new=50, timed="whole", rounds=3),
}


def seconds(server: Server, work: Work) -> float:
    return work.streams * work.new / server.run(work)


async def stall(server: Server) -> dict[str, float]:
    async with httpx.AsyncClient(timeout=1800, trust_env=False) as client:
        running = asyncio.create_task(server.stream(client, replace(JOBS["new"], new=200)))
        await asyncio.sleep(0.3)
        start = time.perf_counter()
        await server.stream(client, replace(JOBS["prompt"], prompt=4096))
        done = time.perf_counter()
        pause = max(after - before for before, after in pairwise(await running))
    return {"longest pause": round(pause, 2), "prompt of 4096": round(done - start, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", required=True)
    server = Server(parser.parse_args().url)
    for name, small in JOBS.items():
        large = replace(small, **{name: 10 * getattr(small, name)})
        ratio = statistics.median(seconds(server, large) / seconds(server, small) for _ in range(small.rounds))
        print(
            json.dumps({name: [getattr(small, name), getattr(large, name)], "time ratio": round(ratio, 1)}), flush=True
        )
    print(json.dumps(asyncio.run(stall(server))))


if __name__ == "__main__":
    main()
