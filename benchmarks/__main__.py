"""Run benchmark rows, each in a process of its own, and print their tables.

python -m benchmarks                 list the rows
python -m benchmarks manual          those that the docs show, the most important first
python -m benchmarks quick           the main ones
python -m benchmarks all             every row
python -m benchmarks ROW...          these rows; shell patterns such as 'quality-*' work

The results of the docs' rows are stored in benchmarks/results, and written into the docs after each row.
"""

import json
import multiprocessing
import os
import pkgutil
import platform
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from datetime import date
from fnmatch import filter as matching
from importlib import import_module

from benchmarks.harness import HERE, KERNELS, ROWS, WORK, data, vector_unit
from benchmarks.tables import manual_rows, markdown, result_file, rewrite_docs

os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # These rows are the CPU's. The GPU's are in gpu.py.
for module in pkgutil.iter_modules([str(HERE / "rows")]):
    import_module(f"benchmarks.rows.{module.name}")


def hardware():
    from llvmlite.binding import get_host_cpu_name

    processor = get_host_cpu_name().replace("znver", "AMD Zen ")
    return f"{os.cpu_count()} cores of {processor} with {vector_unit()}, {platform.system()}"


def rows_for(word):
    groups = {"manual": manual_rows(), "quick": [name for name, row in ROWS.items() if row.quick], "all": list(ROWS)}
    return groups.get(word) or matching(ROWS, word)


def measure(name):
    began, file = time.monotonic(), result_file(name)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        table = process.submit(ROWS[name].measure).result()
    print(f"{name} took {time.monotonic() - began:.0f} s.", flush=True)
    if table:
        result = {"date": date.today().isoformat(), "hardware": hardware(), "table": table}
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8", newline="\n")
        print(markdown(name), flush=True)
    else:  # A row may have no result on this machine, and another's must not stay.
        file.unlink(missing_ok=True)


def main(words):
    if not words:
        print(__doc__, *(f"{name}{' (quick)' * row.quick}" for name, row in ROWS.items()), sep="\n")
    if unknown := [word for word in words if not rows_for(word)]:
        sys.exit(f"No row is called {unknown[0]}. `python -m benchmarks` lists them.")
    os.environ["RAYLOOM_CACHE"] = str(KERNELS)
    WORK.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in dict.fromkeys(name for word in words for name in rows_for(word)):
        if missing := [need for need in ROWS[name].needs if not data(need).exists()]:
            print(f"Skipping {name}: the folder RAYLOOM_DATA has no {missing[0]}.")
            continue
        try:
            measure(name)
        except Exception:  # One row must not cost the rest.
            traceback.print_exc()
            failed.append(name)
        rewrite_docs()
    rewrite_docs()
    if failed:
        sys.exit(f"These rows failed: {' '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
