"""Queue many mixed prompts, with interrupts and out-of-memory errors, and watch the server's memory."""

import argparse
import random
import sys
import time
from collections import Counter
from statistics import median

import psutil

from ..graphs import forecast, node, teacache, with_statistics
from ..machine import hardware
from ..server import Graph, PromptError, Server, running_server

FLAT_MB = 30


def random_prompt(rng: random.Random, fault: str | None) -> Graph:
    others = [
        node("SteepModulationOffload", device="auto"),
        node("SteepTextStreamOffload", device="cpu"),
        node("SteepProfile"),
    ]
    patches = [
        rng.choice([teacache(threshold=0.5), forecast(full_steps=rng.randint(3, 8))]),
        *rng.sample(others, rng.randint(0, 3)),
    ]
    if fault == "out of memory":
        patches.append(node("SteepDemoOutOfMemory", below_sigma=rng.uniform(0.7, 1)))
    rng.shuffle(patches)
    settings = {"cfg": rng.choice([1, 3]), "sampler_name": rng.choice(["euler", "dpmpp_2m", "heun", "euler_ancestral"])}
    steps = 5000 if fault == "interrupt" else rng.randint(10, 20)
    shape = {"size": rng.choice([64, 128, 192]), "batch": rng.randint(1, 2), "prompt": rng.randrange(64)}
    return with_statistics(*patches, steps=steps, seed=rng.randrange(2**32), **shape, **settings)


def attempt(server: Server, graph: Graph, fault: str | None) -> str:
    prompt_id = server.queue(graph)
    if fault == "interrupt":
        time.sleep(0.3)
        server.post("/interrupt", {"prompt_id": prompt_id})
    try:
        server.wait(prompt_id)
        return "finished" if fault is None else f"UNEXPECTED: survived {fault}"
    except PromptError as error:
        expected = {"interrupt": "interrupted", "out of memory": "injected"}
        return fault if fault and expected[fault] in str(error) else f"UNEXPECTED: {error}"
    finally:
        server.post("/history", {"clear": True})


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools benchmark-endurance", description=__doc__)
    parser.add_argument("--prompts", type=int, default=500)
    count, rng = parser.parse_args().prompts, random.Random(0)
    outcomes: Counter[str] = Counter()
    memory = []
    # The host's default cache keeps results until memory runs short, which would hide a leak.
    with running_server(flags=["--cache-classic"]) as server:
        assert server.process is not None
        for _ in range(count):
            fault = rng.choices([None, "interrupt", "out of memory"], [86, 7, 7])[0]
            outcomes[attempt(server, random_prompt(rng, fault), fault)] += 1
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
    fifths = [median(memory[count * part // 5 : count * (part + 1) // 5]) for part in range(5)]
    print(f"{count} prompts on the small model, {hardware()}: {dict(outcomes)}")
    print("Median memory in each fifth, MB:", *(f"{each:.0f}" for each in fifths))
    sys.exit(any("UNEXPECTED" in outcome for outcome in outcomes) or fifths[-1] - fifths[1] > FLAT_MB)


if __name__ == "__main__":
    main()
