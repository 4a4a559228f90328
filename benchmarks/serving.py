"""Tokens a second for 1 and 8 clients, beside llama-server, and the first token of a second turn.

Each client streams a greedy answer to a prompt of its own, which no server has seen. The time runs
from the first request to the last token, so it includes reading the prompts. Servers take turns.
"""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import results
from peers import servers
from peers.llama_file import write
from peers.servers import MODEL, TOPICS

CLIENTS, TOKENS, CONVERSATION = 8, 128, 2000


def request(turn, n, **more):
    question = (
        f"Question {turn}{n}. Write an essay on {TOPICS[n]}: what they are, and why they matter."
    )
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    greedy = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    return {"model": "m", "prompt": prompt} | greedy | more


async def streamed(http, body):
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    async with http.stream("POST", "/v1/completions", json=body) as response:
        found = [x async for x in servers.events(response.raise_for_status())]
    assert found[-1]["usage"]["completion_tokens"] == TOKENS
    return "".join(choice["text"] for x in found for choice in x["choices"])


async def rate(http, turn, clients):
    start = time.perf_counter()
    await asyncio.gather(*(streamed(http, request(turn, n)) for n in range(clients)))
    return clients * TOKENS / (time.perf_counter() - start)


async def agreement(http):
    """How many answers are the same in a batch. Where one first differs, how far the batch's token
    was behind the best, in the logits of the client that was alone."""

    async def answer(n):
        found = await http.post("/v1/completions", json=request("A", n, logprobs=5))
        return found.json()["choices"][0]["logprobs"]

    alone, gaps = [await answer(n) for n in range(CLIENTS)], []
    for one, other in zip(alone, await asyncio.gather(*map(answer, range(CLIENTS))), strict=True):
        steps = zip(one["tokens"], other["tokens"], one["top_logprobs"], strict=True)
        gaps += [top[a] - top.get(b, -99) for a, b, top in steps if a != b][:1]
    return {"the same": CLIENTS - len(gaps), "widest tie": max(gaps, default=0)}


async def first_tokens(http, turn):
    """Seconds, in the first turn of a long conversation and in the second."""
    lines = (f"Fact {n}: {TOPICS[n % 12]} came up on day {n + turn}." for n in range(400))
    text = f"Notes {turn}. " + " ".join(lines)[: CONVERSATION * 100 // 42]
    said, seconds = [{"role": "user", "content": f"{text}\nSum these up."}], []
    for _ in range(2):
        body = {"model": "m", "messages": said, "max_tokens": 24, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        start = time.perf_counter()
        async with http.stream("POST", "/v1/chat/completions", json=body) as response:
            found = [(time.perf_counter(), x) async for x in servers.events(response)]
        seconds.append((found[0][0] - start, found[-1][1]["usage"]["prompt_tokens"]))
        answer = "".join(y["delta"].get("content", "") for _, x in found for y in x["choices"])
        said += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Go on."}]
    return {"tokens": seconds[0][1], "first": seconds[0][0], "second": seconds[1][0]}


def medians(runs):
    return {key: statistics.median(x[key] for x in runs) for key in runs[0]}


async def measure(urls, turns):
    clients, runs = {side: servers.client(url) for side, url in urls.items()}, {}
    for turn in range(turns + 1):  # the first warms up
        for side, http in clients.items():
            found = {n: await rate(http, f"{turn}{n}", n) for n in (1, CLIENTS)}
            runs.setdefault(side, []).append(found)
            print(turn, side, found, flush=True)
    ours = clients["snell"]
    return {
        "tokens a second": {side: medians(own[1:]) for side, own in runs.items()},
        "greedy answers": await agreement(ours),
        "first token": medians([await first_tokens(ours, turn) for turn in range(3)]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", help="its path; without it, snell runs alone")
    parser.add_argument("--budget", type=float, default=0, help="seconds of search")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--json", default=results.SERVING)
    args, threads = parser.parse_args(), results.machine()["threads"]
    with contextlib.ExitStack() as stack:
        ours = servers.snell(MODEL, "--quant", "q8_0", "--budget", args.budget)
        urls = {"snell": stack.enter_context(ours)[0]}
        if args.llama_server:
            file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
            write(MODEL, "q8_0", file)
            for side, flash in (("llama-server", "off"), ("llama-server, flash", "on")):
                words = "-m", file, "-np", CLIENTS, "-c", 8192, "-t", threads, "-fa", flash
                urls[side], _ = stack.enter_context(servers.started(args.llama_server, *words))
        found = asyncio.run(measure(urls, args.turns))
    results.add(args.json, threads, "serving", "load", found | {"budget": args.budget})
    print(found)


if __name__ == "__main__":
    main()
