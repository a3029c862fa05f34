"""Run benchmark rows, each in a process of its own. Store the results, and write them into the docs' tables.

python -m benchmarks                 list the rows
python -m benchmarks quick           the rows that take 10 minutes together
python -m benchmarks all             every row
python -m benchmarks ROW...          these rows; shell patterns such as 'quality-*' work
"""

import json
import multiprocessing
import os
import pkgutil
import platform
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from datetime import date
from fnmatch import fnmatch
from importlib import import_module

from benchmarks.harness import HERE, ROWS, data

RESULTS, DOCS = HERE / "results", HERE.parent / "docs"
TABLE = re.compile(r"(<!-- rows: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)

os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # These rows are the CPU's. The GPU's are in gpu.py.
for module in pkgutil.iter_modules([str(HERE / "rows")]):
    import_module(f"benchmarks.rows.{module.name}")


def hardware():
    from llvmlite.binding import get_host_cpu_name

    return f"{os.cpu_count()} cores of {get_host_cpu_name()}, {platform.system()}"


def measure(name):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        table = process.submit(ROWS[name].measure).result()
    RESULTS.mkdir(exist_ok=True)
    result = {"date": date.today().isoformat(), "hardware": hardware(), "table": table}
    (RESULTS / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
    print(markdown(name))


def markdown(pattern):
    paths = [RESULTS / f"{name}.json" for name in ROWS if fnmatch(name, pattern)]
    results = [json.loads(path.read_bytes()) for path in paths if path.exists()]
    rows = [row for result in results for row in result["table"]]
    if not rows:
        return f"Not measured yet: `python -m benchmarks '{pattern}'`.\n"
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    machines = "; ".join(dict.fromkeys(result["hardware"] for result in results))
    lines = ["| " + " | ".join(map(str, line)) + " |" for line in cells]
    return "\n".join([*lines, "", f"`python -m benchmarks '{pattern}'` on {machines}.", ""])


def rewrite_docs():
    for page in DOCS.glob("*.md"):
        text = page.read_text(encoding="utf-8")
        page.write_text(TABLE.sub(lambda found: found[1] + markdown(found[2]) + found[3], text), encoding="utf-8")


def main(patterns):
    if not patterns:
        print(__doc__, *(f"{name}{' (quick)' * row.quick}" for name, row in ROWS.items()), sep="\n")
    for name, row in ROWS.items():
        if any(p == "all" or (p == "quick" and row.quick) or fnmatch(name, p) for p in patterns):
            if missing := [need for need in row.needs if not data(need).exists()]:
                print(f"Skipping {name}: the folder RAYLOOM_DATA has no {missing[0]}.")
            else:
                measure(name)
                rewrite_docs()
    rewrite_docs()


if __name__ == "__main__":
    main(sys.argv[1:])
