import os
import subprocess
import sys
import time

import psutil
import pytest

from rayloom.base.errors import RayloomError
from rayloom.base.processes import call_in_child
from rayloom.base.threads import using_threads

JOBS = """
import os, sys, time
from rayloom.base.errors import RayloomError
from rayloom.base.processes import tell_parent
from rayloom.base.threads import thread_count

def echo(value):
    print("chatter")
    os.write(1, b"native chatter")
    os.write(2, b"native log" * 100_000)
    tell_parent({"done": 0.5})
    return [value, thread_count(), sorted({"torch", "numba"} & set(sys.modules))]

def refuse():
    raise RayloomError("사진.jpg is empty. Replace it.")

def fail():
    raise KeyError("lens")

def crash():
    os.write(2, b"Check failed: width > 0\\n*** Check failure stack trace: ***\\n    @ 0x7f (unknown)\\n")
    os._exit(134)

def linger():
    tell_parent(os.getpid())
    time.sleep(60)
"""


@pytest.fixture(autouse=True)
def jobs(tmp_path, monkeypatch):
    (tmp_path / "jobs.py").write_text(JOBS, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)


def has_ended(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_values_and_messages_come_back_and_chatter_does_not(tmp_path, capfd):
    messages, value = [], ["é" * 200_000, 1.5, None]
    with using_threads(3):
        result = call_in_child("jobs:echo", {"value": [*value, tmp_path]}, messages.append)
    assert result == [[*value, str(tmp_path)], 3, []]
    assert messages == [{"done": 0.5}]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("refuse", r"^사진\.jpg is empty\. Replace it\.$"),
        ("fail", "jobs:fail crashed with exit code 1: KeyError: 'lens'"),
        ("crash", "exit code 134: Check failed: width > 0"),
    ],
)
def test_every_failure_is_explained_in_a_line(job, message):
    with pytest.raises(RayloomError, match=message) as caught:
        call_in_child(f"jobs:{job}", {})
    assert "\n" not in str(caught.value)


def test_an_interrupted_parent_ends_the_child():
    def interrupt(pid):
        raise KeyboardInterrupt(pid)

    with pytest.raises(KeyboardInterrupt) as caught:
        call_in_child("jobs:linger", {}, interrupt)
    assert has_ended(caught.value.args[0])


def test_the_child_dies_with_a_killed_script_that_has_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("from rayloom.base.processes import call_in_child\ncall_in_child('jobs:linger', {}, print)")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-u", script], stdout=subprocess.PIPE, env=environment) as parent:
        child = int(parent.stdout.readline())
        parent.kill()
    assert has_ended(child)
