#!/usr/bin/env python3
"""Checks `generate --serve` with OpenAI's client, alone and beside clients that hang up.

It needs Linux and the `openai` package, and talks only to the server that it starts. It fails if an answer
differs from the command line's, if a hang-up leaves over two operations to run, or if memory grows.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import openai

PROMPTS = ["The capital of France is", "日本語の"]
MIB = 2**20
# Allocators and drivers keep some memory. A request that leaked its pages would lose far more.
MOST_GROWTH = 16 * MIB
MOST_STORMS = 12


class Case(NamedTuple):
    prompt: str
    text: str
    tokens: int


def require(holds: bool, what: object) -> None:
    if not holds:
        raise AssertionError(what)


class Server:
    def __init__(self, pid: int, address: str, model: str) -> None:
        self.pid, self.address, self.model = pid, address, model
        # No proxy may come between.
        self.http = httpx.Client(trust_env=False, timeout=600)
        self.client = openai.OpenAI(
            base_url=f"{address}/v1", api_key="unused", max_retries=0, http_client=self.http
        )

    def stat(self, name: str) -> int:
        return int(self.http.get(f"{self.address}/stats").json()[name])

    def wait_until(self, name: str, holds: Callable[[int], bool]) -> None:
        deadline = time.monotonic() + 120
        while not holds(value := self.stat(name)):
            require(time.monotonic() < deadline, f"{name} is still {value}")
            time.sleep(0.02)

    def resident(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmRSS:")[1].split()[0]) * 1024

    def create(self, prompt: str, max_tokens: int, **more: Any) -> Any:
        fields = {"model": self.model, "temperature": 0, **more}
        return self.client.completions.create(prompt=prompt, max_tokens=max_tokens, **fields)

    def check_answer(self, case: Case, stream: bool) -> None:
        if stream:
            usage = {"include_usage": True}
            *parts, last = self.create(case.prompt, case.tokens, stream=True, stream_options=usage)
        else:
            last = self.create(case.prompt, case.tokens)
            parts = [last]
        text = "".join(part.choices[0].text for part in parts)
        require(text == case.text, f"{text!r} is not the command line's {case.text!r}")
        require(parts[-1].choices[0].finish_reason in ("length", "stop"), parts[-1])
        require(last.usage.completion_tokens == case.tokens, last)

    def check_refusals(self) -> None:
        require([model.id for model in self.client.models.list()] == [self.model], "the models")
        refused: list[tuple[str, dict[str, Any], int, str]] = [
            ("a", {"temperature": 0.7}, 400, "temperature"),
            ("a", {"model": "another"}, 404, "model"),
            ("word " * 2_000, {}, 400, "prompt"),
        ]
        for prompt, fields, status, param in refused:
            try:
                require(False, self.create(prompt, 1, **fields))
            except openai.APIStatusError as error:
                require((error.status_code, error.param) == (status, param), error)

    def hang_up(self, number: int) -> None:
        """Leaves once the text has begun, or after a moment in the queue or in a long prompt."""
        if number % 4 == 0:
            with self.create("Hello", 300, stream=True) as chunks:
                next(chunks)
            return
        patience = random.Random(number).uniform(0.05, 0.5)
        with suppress(openai.APITimeoutError, httpx.TimeoutException):
            answer = self.create("cold " * 200, 200, stream=number % 2 == 0, timeout=patience)
            if number % 2 == 0:
                answer.close()

    def storm(self, cases: list[Case], hang_ups: int) -> int:
        """Checks answers for as long as others hang up, and gives how many."""

        def ask_on(case: Case, stream: bool, others: list[Future[None]]) -> int:
            answers = 0
            while answers == 0 or not all(other.done() for other in others):
                self.check_answer(case, stream)
                answers, stream = answers + 1, not stream
            return answers

        with ThreadPoolExecutor(3) as rude, ThreadPoolExecutor(len(cases)) as patient:
            gone = [rude.submit(self.hang_up, number) for number in range(hang_ups)]
            asked = [patient.submit(ask_on, it, n % 2 == 0, gone) for n, it in enumerate(cases)]
        for client in gone:
            client.result()
        return sum(client.result() for client in asked)

    def check(self, cases: list[Case], hang_ups: int) -> str:
        self.check_refusals()
        pages, in_use = self.stat("pages"), self.stat("bytes_in_use")
        answers = 0
        resident: list[int] = []
        # The first storm starts the threads and fills the pools that the second then has to do with.
        # A storm's clients may all leave while nothing is queued, so more follow until work is skipped.
        while len(resident) < 2 or (not self.stat("ops_skipped") and len(resident) < MOST_STORMS):
            answers += self.storm(cases, hang_ups // 2)
            self.wait_until("pages_free", lambda free: free == pages)
            self.wait_until("bytes_in_use", lambda now: now <= in_use)
            resident.append(self.resident())
        skipped, left = self.stat("ops_skipped"), self.stat("most_ops_left")
        report = (
            f"{answers} answers were right beside {hang_ups // 2 * len(resident)} hang-ups, "
            f"which skipped {skipped} operations and each left at most {left}; "
            f"resident memory went from {resident[0] / MIB:.1f} to {resident[-1] / MIB:.1f} MiB"
        )
        require(skipped > 0 and left <= 2 and resident[-1] - resident[0] < MOST_GROWTH, report)
        return report


def main() -> None:
    built = Path(__file__).resolve().parents[2] / "target/release/generate"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="+", help="such as cpu, opencl or vulkan")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=6, help="in each answer that is checked")
    parser.add_argument("--hang-ups", type=int, default=100, help="on each device, from 4 up")
    parser.add_argument("--program", type=Path, default=built)
    options = parser.parse_args()

    for device in options.devices:
        command = [options.program, "--model", options.model, "--device", device]
        cases = []
        for prompt in PROMPTS:
            flags = [prompt, "--json", "--tokens", str(options.tokens)]
            outcome = json.loads(subprocess.check_output(command + flags))
            cases.append(Case(prompt, outcome["text"], len(outcome["tokens"])))
        # Room for two of the clients that hang up, so that a third has to wait.
        command += ["--serve", "--port", "0", "--pages", "66"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                line = process.stdout.readline() if process.stdout else ""
                if not line.startswith("listening on http://127.0.0.1:"):
                    sys.exit(f"the server did not start on {device}")
                server = Server(process.pid, line.split()[-1], options.model)
                print(f"{device}: {server.check(cases, options.hang_ups)}", flush=True)
            finally:
                process.terminate()


if __name__ == "__main__":
    main()
