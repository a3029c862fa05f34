"""Which rows the docs show, and their stored results as Markdown."""

import json
import re
from fnmatch import filter as matching

from benchmarks.harness import HERE, ROWS, WORK

RESULTS = HERE / "results"
PAGES = [HERE.parent / "README.md", HERE.parent / "docs" / "benchmarks.md"]
TABLE = re.compile(r"(<!-- (?:rows: (\S+)|headlines) -->\n).*?(<!-- end -->)", re.DOTALL)

# In the order of measuring. The first compiles the kernels that the second would wait for.
MANUAL = (
    *("start-up", "make-*", "poses-bonsai", "quality-*-splats-*", "gallery", "quality-*", "poses-*"),
    *("bake-*-splats", "mesh-*", "command-main", "speed-threads", "bake-*", "command-*", "speed-*"),
)
# For the README: a row, its job, and its result, in which the names are the row's columns.
_SCORE = "{PSNR (dB)} dB; {frame (ms)} ms a frame"
HEADLINES = [
    ("make-can", "a phone video to a page", "ready after {page ready (s)} s; {page (MB)} MB; {PSNR (dB)} dB"),
    ("poses-bonsai", "the poses of a room's photos", "{registered} in {time (s)} s"),
    ("quality-bonsai-splats-30", "Gaussians of that room, trained for 30 s", _SCORE),
    ("quality-lego-splats-30", "Gaussians of lego, trained for 30 s", _SCORE),
    ("quality-lego-hash-30", "a NeRF of lego, trained for 30 s", _SCORE),
    ("start-up", "compiling, in the first `make` on a machine", "{compiling (s)} s more"),
]


def manual_rows():
    return list(dict.fromkeys(name for pattern in MANUAL for name in matching(ROWS, pattern)))


def result_file(name):
    return (RESULTS if name in manual_rows() else WORK) / f"{name}.json"


def results_of(names):
    return {name: json.loads(file.read_bytes()) for name in names if (file := result_file(name)).exists()}


def _table(lines, pattern, results):
    command = "python -m benchmarks " + (f'"{pattern}"' if "*" in pattern else pattern)
    if not lines:
        return f"Not measured yet: `{command}`.\n"
    columns = list(dict.fromkeys(key for line in lines for key in line))
    cells = [columns, ["---"] * len(columns), *([line.get(column, "") for column in columns] for line in lines)]
    machines = "; ".join(dict.fromkeys(result["hardware"] for result in results.values()))
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in cells) + f"\n`{command}` on {machines}.\n"


def markdown(pattern):
    results = results_of(matching(ROWS, pattern))
    return _table([line for result in results.values() for line in result["table"]], pattern, results)


def headlines():
    results = results_of(name for name, _, _ in HEADLINES)
    measured = [(job, text, results[name]["table"][0]) for name, job, text in HEADLINES if name in results]
    return _table([{"job": job, "result": text.format_map(line)} for job, text, line in measured], "manual", results)


def refreshed(text):
    return TABLE.sub(lambda found: found[1] + (markdown(found[2]) if found[2] else headlines()) + found[3], text)


def rewrite_docs():
    for page in PAGES:
        page.write_text(refreshed(page.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
