"""Kills at random moments, a full disk and many writers. Afterwards nothing finished is lost, and nothing is left."""

import contextlib
import functools
import json
import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.command import records, wait_until
from tests.small_models import LOCAL
from tests.standins import llama_server
from tests.standins.echo import Echo
from tests.studies.batch.conftest import table


def gone(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return wait_until(lambda: not any(map(is_alive, processes)))


def saved(labctl):
    files = labctl.folder.glob("results/answers/*/*.jsonl")
    lines = (line for path in files for line in path.read_text().splitlines() if line.endswith("}"))
    return {each["row"]: each["text"] for each in map(json.loads, lines) if "text" in each}


def test_a_benchmark_killed_at_any_moment_keeps_each_point_that_it_announced(labctl, serve):
    server, chance = serve(ttft_s=0.01, gap_s=0.001), random.Random(1)
    for tag in range(6):
        line = f"bench --model m --url {server.url} --concurrency {','.join(map(str, range(4, 25)))} --requests 24"
        process = labctl.start(f"{line} --output-tokens 4 --tag {tag}")
        time.sleep(chance.uniform(0.1, 2.5))
        children = psutil.Process(process.pid).children()
        process.kill()
        announced = process.communicate()[1].count("requests succeeded")
        points = [
            (run, number)
            for run in labctl.stored()
            if run["spec"]["tag"] == [str(tag)]
            for number in range(len(run["points"]))
        ]
        assert len(points) >= announced
        assert all(len(records(*point)) == 24 for point in points)
        assert gone(children)
    assert labctl.run(server, "--concurrency 1 --requests 2")["status"] == "complete"


def test_a_batch_whose_labctl_or_engine_is_killed_at_any_moment_goes_on(labctl, local_model):
    (labctl.folder / "in.csv").write_text("input\n" + "".join(f"Count from {n}.\n" for n in range(200)))
    line = f"batch in.csv --model {local_model} {LOCAL} --max-tokens 4 --concurrency 2"
    chance, kept = random.Random(2), {}
    for victim in ("labctl", "llama-server") * 2:
        process = labctl.start(line)
        next(each for each in process.stderr if each.startswith("Starting"))
        children = wait_until(functools.partial(llama_server.children_of, process))
        time.sleep(chance.uniform(0, 1.5))
        (process if victim == "labctl" else children[0]).kill()
        labctl.finish(process, status=-9 if victim == "labctl" else 1)
        assert gone(children)
        assert kept.items() <= (kept := saved(labctl)).items()
    labctl(line)
    answers = [row[1].removeprefix("'") for row in table(labctl.folder / "in-answers.csv")[1:]]
    assert (len(answers), all(answers), {row: answers[row] for row in kept}) == (200, True, kept)


def test_a_batch_that_fills_the_disk_says_so_and_goes_on_when_there_is_room(labctl):
    (labctl.folder / "in.csv").write_text("input\n" + "".join(f"p{n}\n" for n in range(200)))
    with Echo() as echo:
        echo.reply = lambda prompt, body: prompt * 100
        line = f"batch in.csv --model m --url {echo.url}"
        full = labctl(line, status=1, limits={resource.RLIMIT_FSIZE: (30_000, 30_000)})
        assert "cannot save the answers" in full.stderr
        echo.bodies, kept = [], saved(labctl)
        labctl(line)
    assert 50 < len(kept) < 200
    assert set(echo.prompts) == {f"p{row}" for row in range(200) if row not in kept}
    assert all(answer == prompt * 100 for prompt, answer in table(labctl.folder / "in-answers.csv")[1:])


def test_twenty_writers_share_one_store(labctl, serve):
    line = f"bench --model m --url {serve().url} --concurrency 1 --requests 3 --output-tokens 2 --warmup 0"
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(labctl, [line] * 20))
    assert [(run["status"], len(records(run))) for run in labctl.stored()] == [("complete", 3)] * 20
