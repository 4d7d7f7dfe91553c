"""Measures a running product from outside."""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]


def probe(product, *arguments):
    command = [sys.executable, "-m", "tests.benchmarks.probes", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=product.env, cwd=ROOT))


async def poll_like_tabs(product, path, *, tabs, seconds):
    """As the page does: every 1.5 s, giving up after 10."""
    browser = product.signed_in()
    first_revision, answers, end = browser.get(path).headers["X-Revision"], [], time.monotonic() + seconds

    async def tab(number):
        revision = first_revision
        async with httpx.AsyncClient(base_url=product.url, cookies=browser.cookies, timeout=10, verify=False) as client:
            await asyncio.sleep(1.5 * number / tabs)
            while (started := time.monotonic()) < end:
                try:
                    response = await client.get(path, headers={"X-Revision": revision})
                    status, revision = response.status_code, response.headers.get("X-Revision", "")
                except httpx.HTTPError as error:
                    status = type(error).__name__
                answers.append((status, time.monotonic() - started))
                await asyncio.sleep(max(started + 1.5 - time.monotonic(), 0))

    await asyncio.gather(*map(tab, range(tabs)))
    return answers


def cpu_seconds(processes):
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in processes)
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def megabytes(processes, measure):
    lines = (line for pid in processes for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{measure}:")) / 1024
