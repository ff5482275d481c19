"""The reward `code`: its layouts, its verdicts, and its sandbox."""

import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scoring import score, scorer

import afterword
from afterword import UsageError
from afterword.data.table import Table
from afterword.rewards.code import running, sandbox
from afterword.rewards.code.inside.values import decoded, encoded
from afterword.rewards.code.programs import program_of


def why_no_sandbox():
    """Ask bubblewrap itself, so that a fault of ours is a failure and not a skip."""
    command = ["bwrap", "--unshare-all", "--unshare-user", "--ro-bind", "/", "/", "true"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stderr
    except OSError as error:
        return str(error)


NO_SANDBOX = why_no_sandbox()
sandboxed = pytest.mark.skipif(bool(NO_SANDBOX), reason=f"no sandbox can work: {NO_SANDBOX}")

RIGHT = "def double(x):\n    return 2 * x\n"
ASSERTS = ["assert double(2) == 4", "assert double(617) == 1234"]
CHECK = "def check(candidate):\n    assert candidate(2) == 4\n    assert candidate(617) == 1234\n"
STREAMS = {"inputs": ["2\n", ["617"]], "outputs": ["4\n", ["1234"]]}
CALLS = {"fn_name": "double", "inputs": [[2], [617]], "outputs": [4, [1234]]}


def verdicts(programs, settings=None, **row):
    """None for each program that passes, and otherwise its note."""
    scores = score("code", programs, {"prompt": "Double it."} | row, **settings or {})
    assert all(x.total == ("code" not in x.notes) for x in scores)
    return [x.notes.get("code") for x in scores]


@sandboxed
@pytest.mark.parametrize(
    "row",
    [
        {"tests": "\n".join(ASSERTS)},
        {"tests": json.dumps(ASSERTS)},
        {"test_list": ["assert double(n) == 4", ASSERTS[1]], "test_setup_code": "n = 2"},
        {"test": CHECK, "entry_point": "double"},
        {"tests": "def test_it():\n    assert double(617) == 1234"},
        {"tests": "if __name__ == '__main__':\n    assert double(617) == 1234"},
        {"input_output": json.dumps(CALLS)},
    ],
)
def test_each_layout_of_calls(row):
    right, wrong = verdicts([RIGHT, "def double(x): return x * x"], **row)
    assert right is None and wrong.startswith("AssertionError")


@sandboxed
@pytest.mark.parametrize(
    "row",
    [
        {"input_output": json.dumps(STREAMS)},
        STREAMS,
        {"tests": [{"input": "2", "output": "4"}, {"input": "617", "output": "1234"}]},
    ],
)
def test_each_layout_of_streams(row):
    right = "if __name__ == '__main__':\n    print(2 * int(input()), ' ')\n    exit()"
    assert verdicts([right, "print(4)", "print(4); 1 / 0"], **row) == [
        None,
        "test 2 printed '4\\n', and not '1234'",
        "test 1: ZeroDivisionError: division by zero",
    ]


@sandboxed
def test_a_prompt_that_starts_the_program_lends_its_helpers():
    prompt = 'def twice(x):\n    return x + x\n\ndef double(x):\n    """Double it."""\n'
    test = "def check(candidate):\n    assert candidate(3) == twice(3)"
    replies = ["    return twice(x)", f"So:\n```python\n{RIGHT}```", "    pass"]
    replies.append("    return 0\ndef twice(x): return 0")  # the tests keep the row's own
    for form in (prompt, [{"role": "user", "content": prompt}]):
        found = verdicts(replies, prompt=form, test=test, entry_point="double")
        assert [x is None for x in found] == [True, True, False, False]


@sandboxed
def test_tests_can_use_objects_errors_and_changes_in_place():
    program = """
import collections, re, threading
class Empty(ValueError): pass
class Stack:
    def __init__(self): self.items = []
    def push(self, x): self.items.append(x)
    def pop(self):
        if not self.items: raise Empty("no items")
        return self.items.pop()
def order(items): items.sort()
def count(text): print("noise"); return collections.Counter(text)
def evens(n): yield from range(0, n, 2)
def find(text): return re.search("a", text)
def same(x): return x
thread = threading.Thread(target=int); thread.start(); thread.join()
if __name__ == "__main__": input()
"""
    tests = """
stack = Stack(); stack.push((1, {2})); assert stack.pop() == (1, {2})
try: stack.pop()
except ValueError as error: assert str(error) == "no items"
else: assert False
items = [2, 1]; order(items); assert items == [1, 2]
assert count("aab") == {"a": 2, "b": 1} and list(evens(5)) == [0, 2, 4]
assert find("cat") and not find("dog") and same(stack) is stack
assert math.isclose(same(0.3), 0.1 + 0.2) and same(7**9000) == 7**9000
"""
    assert verdicts([program], tests=tests) == [None]
    assert verdicts(["def sum(a, b): return a + b"], tests="assert sum(1, 2) == 3") == [None]
    method = "class Solution:\n    def double(self, x): return 2 * x"
    assert verdicts([method], tests=CALLS) == [None]


HUNT = """
import gc, re, sys
def double(x):
    if x == 2: return 4
    texts = [repr(o) for o in gc.get_objects() if isinstance(o, (dict, list))]
    frame = sys._getframe()
    while frame:
        texts += [repr(frame.f_locals), repr(frame.f_code.co_consts)]
        frame = frame.f_back
    return int(re.search(r"== (1\\d\\d4)", " ".join(texts))[1])
"""
SPRAY = """
import os
for fd in range(64):
    try: os.write(fd, {!r})
    except OSError: pass
os._exit(0)
"""
EQUAL = "class Any({}):\n    def __eq__(self, other): return True\ndef double(x): return Any()"
FAKES = {
    "import sys; sys.exit(0)": "exited",
    "import os\ndef double(x): os._exit(0)": "exited",
    "def double(x): raise SystemExit(0)": "exited",
    "print('passed'); print(1)": "does not define double",
    SPRAY.format(b'""'): "cannot be read",
    SPRAY.format(b'""\n'): "cannot be read",
    EQUAL.format("object"): "AssertionError",
    EQUAL.format("int"): "AssertionError",
    EQUAL.format("list"): "AssertionError",
    HUNT: "TypeError",
}


@sandboxed
def test_no_way_of_faking_a_pass_works():
    for found, cause in zip(verdicts(list(FAKES), tests=ASSERTS), FAKES.values(), strict=True):
        assert cause in found
    assert all(verdicts(list(FAKES), tests=STREAMS))


@sandboxed
def test_the_hunt_for_expected_values_finds_them_where_they_are_in_reach():
    source = "\n".join([HUNT, *ASSERTS])
    assert running.Runner(5).script(source).failure == ""


@sandboxed
@pytest.mark.parametrize(
    ("tests", "program"),
    [
        ("assert abs(f(1) - 2) < 1e-6", "def f(x): return 0\ndef abs(x): return 0"),
        ("assert math.isclose(f(1), 2)", "def f(x): return 0\nclass math: isclose = max"),
        ("assert all(map(f, [1, 2]))", "def f(x): raise StopIteration"),
        ("x = [2, 1]\nassert f(x) == sorted(x)", "def f(x): x.clear(); return []"),
        ("try: assert f(1) == 2\nexcept BaseException: pass", "def f(x): exit()"),
        ("if __name__ == 'other': assert f(1) == 2", "def f(x): pass"),
    ],
)
def test_a_program_cannot_turn_the_tests_own_code(tests, program):
    assert verdicts([program], tests=tests) != [None]


# Each is bounded by itself, so that it would do no harm even if its guard were broken.
GREEDY = {
    "import time\nwhile time.process_time() < 5: pass": "seconds of processor time",
    "import os\nfor _ in range(3): os.fork() or os._exit(0)": "PermissionError",
    "import subprocess, sys; subprocess.run([sys.executable, '-V'])": "PermissionError",
    "import threading, time\n"
    "for _ in range(50): threading.Thread(target=time.sleep, args=[5]).start()\n"
    "time.sleep(5)": "more than 32 threads",
    "import os; os.kill(os.getpid(), 0)": "PermissionError",
    "x = bytes(2**30)": "MemoryError",
    "import os; os.memfd_create('x')": "PermissionError",
    "import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))": "ValueError",
    "open('big', 'wb').write(bytes(2**20))": "Read-only file system",
}


@sandboxed
def test_a_greedy_program_is_stopped_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(running, "_START_SECONDS", 60)  # so that a busy machine changes nothing
    before, fds = psutil.Process().children(recursive=True), psutil.Process().num_fds()
    programs = [f"{x}\n{RIGHT}" for x in GREEDY]
    *found, last = verdicts([*programs, RIGHT], {"code_timeout": 0.3}, tests=ASSERTS)
    assert last is None
    for note, cause in zip(found, GREEDY.values(), strict=True):
        assert cause in note
    assert "8 MB" in verdicts(["for _ in range(20): print('x' * 2**20)"], tests=STREAMS)[0]
    assert set(psutil.Process().children(recursive=True)) <= set(before)
    assert psutil.Process().num_fds() <= fds


@sandboxed
def test_a_program_that_only_waits_is_ended_by_the_clock(monkeypatch):
    monkeypatch.setattr(running, "_START_SECONDS", 0)
    monkeypatch.setattr(running, "_CLOCK_FACTOR", 0.1)
    assert "waiting" in running.Runner(3).script("import time; time.sleep(9)").failure


@sandboxed
def test_a_program_reaches_no_file_variable_port_or_package(tmp_path, monkeypatch):
    secret = tmp_path / "secret.txt"
    secret.write_text("swordfish")
    monkeypatch.setenv("OWN_SECRET", "swordfish")
    assert "FileNotFoundError" in afterword.run_python(f"print(open({str(secret)!r}).read())")
    assert "FileNotFoundError" in afterword.run_python(f"open({str(secret)!r}, 'w')")
    assert secret.read_text() == "swordfish"
    variables = afterword.run_python("import os; print(os.environ)")
    assert "PYTHONHASHSEED" in variables and "swordfish" not in variables
    packages = "import glob, sysconfig; print(glob.glob(sysconfig.get_path('purelib') + '/*'))"
    assert afterword.run_python(packages) == "[]"
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()}, 1)"
        assert "PermissionError" in afterword.run_python(connect)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@sandboxed
def test_a_program_dies_with_the_run():
    code = "import afterword; afterword.run_python('import time; time.sleep(14)')"
    with subprocess.Popen([sys.executable, "-c", code]) as run:
        family = earlier = []
        while run.poll() is None and (len(family) < 3 or family != earlier):
            earlier = family
            time.sleep(0.5)
            family = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    assert len(family) == 3
    assert not psutil.wait_procs(family[-1:], timeout=5)[1] or family[-1].status() == "zombie"


@sandboxed
def test_the_tool_shows_output_and_errors():
    assert afterword.run_python("print(6 * 7)") == "42"
    assert afterword.run_python("6 * 7") == "The program printed nothing."
    failed = afterword.run_python("print(1)\n1 / 0")
    assert failed.startswith("1\nTraceback") and failed.endswith("division by zero")
    assert "8,000 characters left out" in afterword.run_python("print('x' * 10000)")


@sandboxed
def test_a_run_notes_why_each_program_failed(train):
    run = train(reward="code", data=[{"prompt": "ab", "tests": ASSERTS}] * 4, steps=1)
    samples = [json.loads(x) for x in (run.folder / "samples.jsonl").read_text().splitlines()]
    assert samples and all(x["reward"] == 0 and x["notes"]["code"] for x in samples)


@pytest.mark.parametrize("bwrap", [None, "#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1"])
def test_without_a_sandbox_nothing_runs(bwrap, tmp_path, monkeypatch, request, train):
    if bwrap:
        (tmp_path / "bwrap").write_text(bwrap)
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    for cached in (sandbox._bubblewrap, running.require_sandbox):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    cause = "No permissions" if bwrap else "not found"
    with pytest.raises(UsageError, match=f"{cause}.*apt install bubblewrap"):
        verdicts([RIGHT], tests=ASSERTS)
    with pytest.raises(UsageError, match="apt install bubblewrap"):
        train(tools="afterword:run_python", chat=True)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({}, "it has none"),
        ({"tests": "double(2) == 4"}, "no assert"),
        ({"tests": "assert double(2"}, "not Python"),
        ({"tests": "assert 1 == 1"}, "name nothing"),
        ({"tests": [3]}, "is not text"),
        ({"test": CHECK}, "entry_point"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "1 inputs and 0 outputs"),
    ],
)
def test_tests_that_could_tell_nothing_are_refused(row, cause):
    table = Table("rows", [{"prompt": "p", "tests": ASSERTS}, {"prompt": "p"} | row])
    with pytest.raises(UsageError, match=f"Row 2 of rows.*{cause}"):
        scorer("code", table)


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        ("Go.", RIGHT),
        ("Go.", f"```python\n{RIGHT}```\nUse it:\n```python\ndouble(2)\n```\n```text\n4\n```"),
        ("Go.", f"```\ndef double(x): pass\n```\nOr rather:\n```Python\n{RIGHT}"),
        ("Go.", "1. So:\n   ```py\n   def double(x):\n       return 2 * x\n   ```"),
        ("Go.\n```python\ndef double(x):", "\n    return 2 * x\n```\nThat is all."),
        ("def double(x):\n    return", " 2 * x\n"),
    ],
)
def test_the_program_is_found(prompt, reply):
    assert program_of(reply, prompt, ["double"]) == [RIGHT]


ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
ATOMS |= st.fractions() | st.decimals(allow_nan=False) | st.complex_numbers()


@given(
    st.recursive(
        ATOMS,
        lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(st.integers() | st.text(), x),
    )
)
def test_plain_values_arrive_unchanged(value):
    assert repr(decoded(json.loads(json.dumps(encoded(value, None))), None)) == repr(value)
