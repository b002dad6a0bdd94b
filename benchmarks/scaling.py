#!/usr/bin/env python3
"""Check that a running server's time grows no faster than its load.

    scaling.py --url http://127.0.0.1:3000

The prompt length, the number of requests and the output length are multiplied by ten in turn, and each line gives the
ratio of the large workload's time to the small one's. The last line gives the longest pause in a running stream while
a long prompt is prefilled, and the time that this prompt takes.
"""

import argparse
import asyncio
import json
import statistics
import time
from dataclasses import replace
from itertools import pairwise

import httpx
from race import TIMEOUT_SECONDS, Server, Work

# Each key names the field of its workload that is multiplied by ten.
SMALL_WORK = {
    "prompt": Work(streams=1, prompt=400, new=1, timed="whole", rounds=3),
    "streams": Work(streams=8, prompt=32, new=32, timed="whole", rounds=3),
    "new": Work(streams=1, prompt=32, new=50, timed="whole", rounds=3),
}


def measure_seconds(server: Server, work: Work) -> float:
    return work.streams * work.new / server.run(work)


async def measure_stall(server: Server) -> dict[str, float]:
    """Measures how long a running stream pauses while another request's long prompt is prefilled."""
    async with httpx.AsyncClient(timeout=TIMEOUT_SECONDS, trust_env=False) as client:
        running = asyncio.create_task(server.stream(client, replace(SMALL_WORK["new"], new=200)))
        # This gives the stream time to start decoding.
        await asyncio.sleep(0.3)
        start = time.perf_counter()
        await server.stream(client, replace(SMALL_WORK["prompt"], prompt=4096))
        prompt_seconds = time.perf_counter() - start
        token_times = await running
    max_pause = max(after - before for before, after in pairwise(token_times))
    return {"longest pause": round(max_pause, 2), "prompt of 4096": round(prompt_seconds, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", required=True)
    server = Server(parser.parse_args().url)
    for field, small in SMALL_WORK.items():
        size = getattr(small, field)
        large = replace(small, **{field: 10 * size})
        ratios = [measure_seconds(server, large) / measure_seconds(server, small) for _ in range(small.rounds)]
        print(json.dumps({field: [size, 10 * size], "time ratio": round(statistics.median(ratios), 1)}), flush=True)
    print(json.dumps(asyncio.run(measure_stall(server))))


if __name__ == "__main__":
    main()
