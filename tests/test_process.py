"""Programs as subjects: honest ones, faulty ones, and ones that die, hang or print rubbish."""

import gc
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import redkey
from redkey_properties.adapters import process
from redkey_reports.text import describe

EXAMPLE = Path(__file__).parents[1] / "examples" / "javascript"
IDS = np.array([[1, 2, 3]])
FORWARD = {"function": "forward", "parameters": ["ids"]}
DECODER = {"kind": "Decoder", "forward": FORWARD, "vocab_size": 9, "max_length": 8}

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs process groups")

# Each process of a program holds a lock on a file, so a free lock means that all have ended.
SCRIPT = """
import fcntl, json, os, subprocess, sys, time
lock = open({lock!r}, "w")
fcntl.flock(lock, fcntl.LOCK_SH)
def say(**message): print(json.dumps(message), flush=True)
def log(text): print(text, file=sys.stderr, flush=True)
def fork(): os.fork() or time.sleep(100)
say(**{greeting!r})
for line in sys.stdin.buffer:
    request = json.loads(line)
    sys.stdin.buffer.read(request["bytes"])
    value = request["id"]
    {body}
    say(id=request["id"], value=value)
"""


class Programs:
    def __init__(self, folder):
        self.path, self.lock = folder / "my program.py", folder / "lock"

    def command(self, body="", subject=DECODER, **greeting):
        greeting = {"protocol": 1, "subjects": [subject]} | greeting
        self.path.write_text(SCRIPT.format(lock=str(self.lock), greeting=greeting, body=body))
        return shlex.join([sys.executable, "-IS", str(self.path)])

    def subject(self, body="", subject=DECODER, timeout=60):
        return redkey.from_process(self.command(body, subject), timeout)[0]

    def have_ended(self):
        import fcntl

        with self.lock.open() as file:
            for _ in range(1000):
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    time.sleep(0.01)
                else:
                    return True
        return False


@pytest.fixture
def programs(tmp_path):
    return Programs(tmp_path)


ECHO_ZEROS = 'B, T = request["arguments"]["ids"]["shape"]; value = [[[0.5]] * T] * B'
MISDEEDS = {  # each with what the message must quote
    "sys.exit(37)": "37",
    "fork(); os._exit(41)": "41",
    "os.kill(os.getpid(), 9)": "Killed",
    "fork(); print('step 1 of 9', flush=True)": "step 1 of 9",
    "say(id=0, value=0)": '"id"',
    "say(id=1)": '"value"',
    "say(id=1, value=0, bytes=2**60)": '"bytes"',
}


@pytest.mark.parametrize(
    ("misdeed", "quoted"),
    [
        *MISDEEDS.items(),
        pytest.param("os.close(1); time.sleep(100)", "stdout", marks=pytest.mark.slow),
    ],
)
def test_a_misdeed_is_an_error_with_the_end_of_stderr(programs, misdeed, quoted):
    subject = programs.subject(f"log('last' + ' words'); {misdeed}")
    (result,) = redkey.check(subject, claims="output.shape").results
    assert result.verdict == "error"
    assert quoted in result.message
    assert "last words" in describe(result)
    assert programs.have_ended()


@pytest.mark.slow
@pytest.mark.parametrize("start", ["", "os.setsid(); "])
def test_a_hang_ends_the_program_and_all_that_it_started(programs, start):
    subject = programs.subject(f"{start}fork(); log('stuck'); time.sleep(100)", timeout=1)
    with pytest.raises(TimeoutError, match="stuck"):
        subject.forward(IDS)
    assert programs.have_ended()


def test_a_program_that_keeps_hanging_is_given_up(programs):
    subject = programs.subject("time.sleep(100)", timeout=0.05)
    children = []
    for _ in range(4):
        with pytest.raises(TimeoutError):
            subject.forward(IDS)
        children.append(subject.forward.program.child)
    assert len(set(children)) == 3


def test_a_dead_program_is_started_again_for_the_next_claim(programs, tmp_path):
    once = repr(str(tmp_path / "died"))
    death = f"value == 2 and not os.path.exists({once}) and sys.exit(open({once}, 'w'))"
    subject = programs.subject(f"{death}; {ECHO_ZEROS}")
    report = redkey.check(subject, claims=["output.shape", "output.finite"], profile="quick")
    assert [result.verdict for result in report.results] == ["error", "pass"]


def test_a_chatty_program_is_not_blocked_and_only_its_last_words_are_kept(programs):
    subject = programs.subject("log('x' * 10**7 + 'end'); value > 1 and sys.exit(1)")
    assert subject.forward(IDS) == 1
    with pytest.raises(ChildProcessError, match=r"\nx{3000,4000}end$"):
        subject.forward(IDS)


def test_a_reported_error_leaves_the_program_running(programs):
    subject = programs.subject("if value == 1: say(id=1, error='No memory.'); continue")
    with pytest.raises(ChildProcessError, match="No memory"):
        subject.forward(IDS)
    assert subject.forward(IDS) == 2


def test_a_program_ends_with_the_check(programs):
    subject = programs.subject(f"value == 1 and fork(); {ECHO_ZEROS}")
    assert redkey.check(subject, claims="output.shape").results[0].verdict == "pass"
    assert programs.have_ended()


def test_a_program_ends_when_its_subjects_are_dropped(programs):
    programs.subject("fork()").forward(IDS)
    gc.collect()
    assert programs.have_ended()


def test_ctrl_c_ends_the_program(programs):
    subject = programs.subject("fork(); os.kill(os.getppid(), 2); time.sleep(100)")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        with pytest.raises(KeyboardInterrupt):
            subject.forward(IDS)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert programs.have_ended()


@pytest.mark.parametrize(("end", "status"), [("", 0), ("os.kill(os.getpid(), 9)", -9)])
def test_a_program_does_not_outlive_redkey(programs, end, status):
    command = programs.command("os.setsid(); fork()")
    code = f"import os, redkey; s = redkey.from_process({command!r})[0]; s.forward(0); {end}"
    run = subprocess.run([sys.executable, "-Xdev", "-c", code], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (status, "")
    assert programs.have_ended()


@pytest.mark.slow
def test_the_command_shows_the_stderr_of_a_hang(programs):
    target = "exec:" + programs.command("log('stuck' + ' here'); time.sleep(100)")
    words = ["-m", "redkey", "check", target, "--claim", "output.shape", "--timeout", "1"]
    run = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert run.returncode == 1
    assert "stuck here" in run.stdout
    assert programs.have_ended()


def test_the_declared_parameters_are_the_signature(programs):
    forward = FORWARD | {"parameters": ["ids", "keep", "positions?"]}
    subject = programs.subject("value = list(request['arguments'])", DECODER | {"forward": forward})
    assert subject.extras == {"forward": {"keep": True, "positions": False}}
    assert subject.forward(IDS, keep=IDS > 0) == ["ids", "keep"]


def test_a_program_may_declare_a_chunk(programs):
    assert programs.subject("value = 0", DECODER | {"chunk": 4}).chunk == 4


def test_a_state_stays_with_the_program_until_it_is_dropped(programs):
    step = {"function": "step", "parameters": ["ids", "state"]}
    body = "value = [[repr(request['arguments']['state']), request['release']], {'handle': %s}]"
    subject = programs.subject(body % "min(value, 2)", DECODER | {"step": step})
    state, seen = None, []
    for _ in range(4):
        output, state = subject.step(IDS, state)
        seen.append(output)
    one, two = "{'handle': 1}", "{'handle': 2}"
    assert seen == [["None", []], [one, []], [two, [1]], [two, []]]
    process.stop([subject])
    with pytest.raises(ChildProcessError, match="state"):
        subject.step(IDS, state)


def test_a_port_loads_its_checkpoint_again_after_a_restart(programs, tmp_path):
    port = {"kind": "Port", "family": "gpt2", "load": {"function": "", "parameters": ["folder"]}}
    body = (
        "value = request['function'] or {'parameters': ['ids'], "
        "'function': f\"{os.getpid()} {request['arguments']['folder']}\"}"
    )
    subject = programs.subject(body, port)
    forward = subject.load(tmp_path)
    before = forward(IDS).split(" ", 1)
    process.stop([subject])
    after = forward(IDS).split(" ", 1)
    assert before[0] != after[0]
    assert before[1] == after[1] == str(tmp_path)


WRONG = {
    '"protocol": 2': {"protocol": 2},
    '"subjects"': {"subjects": []},
    "Decoder": {"subject": DECODER | {"kind": "decoder"}},
    "vocab_size": {"subject": DECODER | {"vocab": 3}},
    "max_length": {"subject": {"kind": "Decoder", "forward": FORWARD, "vocab_size": 9}},
    "arrays": {"subject": DECODER | {"arrays": "torch"}},
    "ids": {"subject": DECODER | {"forward": FORWARD | {"parameters": ["keep"]}}},
    "keep": {"subject": DECODER | {"forward": FORWARD | {"parameters": ["ids", "kep?"]}}},
    "forward": {"subject": DECODER | {"forward": FORWARD | {"parameters": ["ids", ""]}}},
}


@pytest.mark.parametrize("complaint", WRONG)
def test_a_wrong_greeting_is_wrong_use(programs, complaint):
    with pytest.raises(redkey.UsageError, match=complaint):
        redkey.from_process(programs.command(**WRONG[complaint]))
    assert programs.have_ended()


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        (" ", "empty"),
        ("node 'model.js", "No closing quotation"),
        ("./no-such-program --flag", "no-such-program"),
        ([sys.executable, "-c", "import no_such_module"], "no_such_module'"),
        ("echo $HOME ; true", r"\$HOME ; true"),  # no shell has read it
    ],
)
def test_a_wrong_command_is_wrong_use(command, complaint):
    with pytest.raises(redkey.UsageError, match=complaint):
        redkey.from_process(command)


@pytest.mark.slow
def test_data_subjects_and_ports_conform_through_a_program():
    subjects = redkey.from_process([sys.executable, Path(__file__).parent / "reference_program.py"])
    claims = ["*.output", "nsp.layout", "clm", "numerics"]
    report = redkey.check(subjects, profile="quick", claims=claims)
    others = [(r.subject, r.claim, r.verdict) for r in report.results if r.verdict != "pass"]
    assert others == [("reference padding-free batches", "clm.with_loss", "skipped")], str(report)
    passed = {result.claim.split(".")[0] for result in report.results if result.verdict == "pass"}
    assert passed >= {"mlm", "nsp", "clm", "span", "denoise", "loss", "numerics"}


@pytest.mark.slow
def test_losses_and_accumulation_through_a_program():
    due = {
        ("loss_with_num_items_in_batch", "loss.no_labels"): "pass",
        ("num_items_in_batch_ignored", "loss.micro_batches"): "fail",
        ("loss_of_two_classes", "loss.shift"): "pass",
        ("model_whose_labels_come_shifted", "loss.own_logits"): "pass",
        ("accumulates_shifted_labels", "gradients.accumulated"): "pass",
        ("accumulates_a_mean_of_means", "gradients.accumulated"): "fail",
        ("masker_of_pairs_only", "mlm.output"): "pass",
        ("masker_of_long_rows_only", "mlm.output"): "pass",
    }
    names, claims = zip(*due, strict=True)
    program = [sys.executable, Path(__file__).parent / "reference_program.py", *names]
    report = redkey.check(redkey.from_process(program), profile="quick", claims=claims)
    found = {(result.subject, result.claim): result.verdict for result in report.results}
    assert {key: found[key] for key in due} == due


def check_example(folder, old="", new="", **options):
    if not shutil.which("node"):
        pytest.skip("needs node")
    model = shutil.copytree(EXAMPLE, folder / "example") / "model.js"
    assert old in model.read_text()
    model.write_text(model.read_text().replace(old, new))
    return redkey.check(redkey.from_process(["node", model]), **options)


@pytest.mark.slow
@pytest.mark.peer
def test_the_javascript_example_conforms(tmp_path):
    report = check_example(tmp_path, strict=True, profile="quick")
    assert report.ok, str(report)
    passed = {result.claim.split(".")[0] for result in report.results if result.verdict == "pass"}
    assert passed >= {"causal", "cache", "mlm"}


@pytest.mark.slow
@pytest.mark.peer
@pytest.mark.parametrize(
    ("old", "new", "claim"),
    [
        ("past + t + 1", "past + t + 2", "causal.no_future"),
        ("positions[past + t]", "positions[t]", "cache.steps"),
        ("id >= FIRST_WORD &&", "id !== PAD &&", "mlm.specials"),
    ],
)
def test_a_fault_in_the_javascript_example_is_caught(tmp_path, old, new, claim):
    (result,) = check_example(tmp_path, old, new, claims=claim, profile="quick").results
    assert result.verdict == "fail"
