"""Rewards that hang. Each takes a TRL reward's arguments; this file imports no torch."""

import asyncio
import contextlib
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

released = threading.Event()  # lets a test end the threads that it left


def backtracking(completions):
    re.match(r"(a+)+$", "a" * 64 + "b")


def huge_power(completions):
    eval("9**9**9")


def thread_pool(completions):
    with ThreadPoolExecutor() as pool:
        pool.submit(released.wait).result()


def bare_except(completions):
    while True:
        try:
            time.sleep(600)
        except:  # noqa: E722
            continue


def nested_bare_excepts(completions):
    while True:
        try:
            bare_except(completions)
        except:  # noqa: E722
            continue


def swallows_and_returns(completions):
    with contextlib.suppress(BaseException):
        time.sleep(600)
    return [0] * len(completions)


async def never_awaits(completions):
    released.wait()
    await asyncio.sleep(0)


def native_loop(completions):
    sum(range(10**15))  # never looks for signals
