"""Many clients for a long time, of which some hang up and some send bad requests.

It fails unless each request is answered or refused, no page stays held, and memory is flat.
"""

import argparse
import asyncio
import contextlib
import random
import sys
import time
from collections import Counter

import psutil
import results
from peers import servers
from peers.servers import MODEL, TOPICS

FLAT = 1.03  # the most that memory may grow by, in the second half
BAD = [
    ({"temperature": -1}, 400),
    ({"unheard_of": 1}, 400),
    ({"model": "other"}, 404),
    ({"messages": [{"role": "user", "content": "a " * 9000}]}, 400),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}}, 400),
    ({"user": "x" * 2**20}, 413),
]
GOOD = [{}, {}, {"top_p": 0.9}, {"logprobs": True}, {"response_format": {"type": "json_object"}}]
SYSTEM = {"role": "system", "content": "You answer questions about the natural world. " * 10}


async def one(http, rng):
    """How a request ended."""
    question = " ".join(rng.choices(TOPICS, k=rng.randint(1, 80)))
    said = [SYSTEM] * rng.randint(0, 1) + [{"role": "user", "content": f"Write about {question}."}]
    body = {"model": "m", "messages": said, "max_tokens": rng.randint(1, 96), "stream": True}
    kind = rng.choices(["good", "bad", "hangs up"], [6, 2, 2])[0]
    changes, expected = rng.choice(BAD) if kind == "bad" else (rng.choice(GOOD), 200)
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(rng.uniform(0, 20) if kind == "hangs up" else None),
            http.stream("POST", "/v1/chat/completions", json=body | changes) as response,
        ):
            if (status := response.status_code) != 200:
                is_due = status in (expected, 429) and b'"message"' in await response.aread()
                await asyncio.sleep(1)
                return f"refused with {status}" if is_due else f"wrong: {status}"
            found = [x async for x in servers.events(response)]
            is_whole = expected == 200 and found[-1].get("choices", [{}])[0].get("finish_reason")
            return "answered" if is_whole else f"wrong: {found[-1]}"
    return "hung up"


async def soak(url, process, clients, seconds):
    http, ends, memory = servers.client(url), Counter(), []
    deadline = time.monotonic() + seconds

    async def keep_asking(rng):
        while time.monotonic() < deadline:
            ending = await one(http, rng)
            ends[ending] += 1

    async def watch():
        for _ in range(20):
            await asyncio.sleep(seconds / 20)
            memory.append(psutil.Process(process.pid).memory_info().rss / 1e6)

    await asyncio.gather(watch(), *(keep_asking(random.Random(n)) for n in range(clients)))
    await asyncio.sleep(2)
    return {
        "clients": clients,
        "seconds": seconds,
        "requests": dict(sorted(ends.items())),
        "pages held": await servers.metric(http, "snell_kv_pages", state="held"),
        "tokens": await servers.metric(http, "snell_generated_tokens_total"),
        "memory, MB": memory,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--json", default=results.SERVING)
    args = parser.parse_args()
    with servers.snell(args.model, "--quant", "q8_0", "--max-queue", 40, "--max-body", 1) as server:
        found = asyncio.run(soak(*server, args.clients, args.seconds))
    print(found)
    memory, wrong = found["memory, MB"], [x for x in found["requests"] if x.startswith("wrong")]
    if wrong or found["pages held"] or max(memory[10:]) > memory[9] * FLAT:
        sys.exit("The soak failed.")
    results.add(args.json, results.machine()["threads"], "serving", "soak", found)


if __name__ == "__main__":
    main()
