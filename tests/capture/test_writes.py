"""What forward or a hook writes out appears once in each call, with real values."""

import builtins
import contextlib
import csv
import functools
import io
import json
import logging
import os
import pickle
import queue
import socket
import sys
import types
import warnings

import pytest
import torch
from torch import nn

import lastuse

pytestmark = pytest.mark.filterwarnings("ignore:lastuse cannot capture")
CALLS = [(2, 1.0), (2, 2.0), (3, 3.0), (4, 4.0), (2, 5.0), (2, 6.0), (2, 7.0)]  # rows, and their value
EXPECTED = [f"{rows * value}" for rows, value in CALLS]


def hooked(hook):
    model = nn.Sequential(nn.Identity(), nn.ReLU()).eval()
    model[0].register_forward_hook(lambda module, inputs, result: hook(result) and None)
    return model


def call_all(model, **options):
    fast = lastuse.apply(model, **options)
    for rows, value in CALLS:
        model(torch.full((rows,), value))
    return fast


def swallowing(file, text):
    try:
        file.write(text)
    except Exception:
        file.write("failed\n")


TO_A_FILE = {
    "write": lambda file: lambda text: file.write(f"{text}\n"),
    "writelines": lambda file: lambda text: file.writelines([text, "\n"]),
    "print": lambda file: lambda text: print(text, file=file),
    "partial": lambda file: functools.partial(print, file=file),
    "csv": lambda file: lambda text: csv.writer(file).writerow([text]),
    "json": lambda file: lambda text: (json.dump(text, file), file.write("\n")),
    "descriptor": lambda file: functools.partial(
        lambda fd, text: os.write(fd, f"{text}\n".encode()), file.fileno()
    ),
    "caught": lambda file: lambda text: swallowing(file, f"{text}\n"),
}


@pytest.mark.runs_as_python
@pytest.mark.parametrize("way", TO_A_FILE)
def test_a_file_gets_each_call(way, tmp_path):
    with (tmp_path / "log").open("w") as file:
        write = TO_A_FILE[way](file)
        call_all(hooked(lambda x: write(f"{x.sum()}")))
    assert (tmp_path / "log").read_text().replace('"', "").split() == EXPECTED


@pytest.mark.runs_as_python
@pytest.mark.parametrize("dump", [pickle.dump, torch.save])
def test_a_binary_file_gets_what_eager_writes(dump, tmp_path):
    with (tmp_path / "planned").open("wb") as planned, (tmp_path / "eager").open("wb") as eager:
        call_all(hooked(lambda x: dump("called", planned)))
        for _ in CALLS:
            dump("called", eager)
    assert (tmp_path / "planned").stat().st_size == (tmp_path / "eager").stat().st_size


class Notebook:
    """A standard output that is written in Python."""

    def __init__(self):
        self.text = io.StringIO()

    def write(self, text):
        self.text.write(text)


@pytest.mark.runs_as_python
@pytest.mark.parametrize("write", [print, lambda text: sys.stdout.write(f"{text}\n")])
@pytest.mark.parametrize("stream", [io.StringIO, Notebook])
def test_standard_output_gets_each_call(write, stream):
    with contextlib.redirect_stdout(stream()) as output:
        call_all(hooked(lambda x: write(f"{x.sum()}")))
    assert getattr(output, "text", output).getvalue().split() == EXPECTED


@pytest.mark.runs_as_python
def test_a_print_that_the_program_has_replaced_gets_each_call(monkeypatch, capsys):
    native = print
    monkeypatch.setattr(builtins, "print", lambda text: native(text))
    call_all(hooked(lambda x: print(f"{x.sum()}")))
    assert capsys.readouterr().out.split() == EXPECTED


@pytest.mark.runs_as_python
@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue, queue.LifoQueue])
def test_a_queue_gets_each_call(kind):
    items = kind()
    call_all(hooked(lambda x: items.put(x.sum())))
    assert sorted(f"{items.get()}" for _ in range(items.qsize())) == sorted(EXPECTED)


@pytest.mark.runs_as_python
def test_a_socket_gets_each_call():
    sender, receiver = socket.socketpair()
    with sender, receiver:
        call_all(hooked(lambda x: sender.sendall(f"{x.sum()} ".encode())))
        assert receiver.recv(1024).decode().split() == EXPECTED


@pytest.mark.runs_as_python
def test_a_buffer_gets_each_call():
    sent = bytearray()
    call_all(hooked(lambda x: sent.extend(f"{x.sum()} ".encode())))
    assert sent.decode().split() == EXPECTED


@pytest.mark.runs_as_python
def test_a_hook_in_backward_prints_at_each_step(capsys):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    model[1].register_full_backward_hook(lambda module, inputs, results: print(f"{results[0].sum()}"))
    fast = lastuse.compile(model, train=True)
    for scale in (1, 2, 3):
        (fast(torch.ones(1, 2)).sum() * scale).backward()
    assert capsys.readouterr().out.split() == ["1.0", "2.0", "3.0"]


@pytest.fixture
def log(request):
    """A logger of the test's own, its handler, and what that has written."""
    logger, stream = logging.getLogger(request.node.name), io.StringIO()
    logger.propagate, logger.handlers = False, [logging.StreamHandler(stream)]
    logger.setLevel(logging.INFO)
    return types.SimpleNamespace(
        logger=logger, handler=logger.handlers[0], lines=lambda: stream.getvalue().split()
    )


@pytest.mark.runs_as_python
@pytest.mark.parametrize("silent", ["logger", "handler"])
def test_logging_is_captured_until_it_is_enabled(log, silent):
    logger = log.logger
    logger.handlers = [log.handler]  # without pytest's
    getattr(log, silent).setLevel(logging.ERROR)
    model = hooked(lambda x: logger.info("%s", x.sum().item()))
    assert not call_all(model).plan.eager_parts
    getattr(log, silent).setLevel(logging.INFO)
    for rows, value in CALLS:
        model(torch.full((rows,), value))
    assert log.lines() == EXPECTED


def test_a_message_that_is_logged_once_costs_no_capture(log):
    warning_once = functools.cache(lambda logger, text: logger.warning(text))
    logger = log.logger
    call_all(hooked(lambda x: warning_once(logger, "old")), whole=True)
    assert log.lines() == ["old"]


@pytest.mark.runs_as_python
def test_a_message_behind_a_librarys_flag_is_printed_once(capsys):
    library = {"__name__": "talking", "__file__": "/env/site-packages/talking.py", "told": set()}
    exec("def tell(x):\n if 'old' not in told:\n  told.add('old')\n  print('old')", library)
    assert not call_all(hooked(library["tell"])).plan.eager_parts
    assert capsys.readouterr().out == "old\n"


@pytest.mark.runs_as_python
def test_a_warning_has_real_values():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        call_all(hooked(lambda x: warnings.warn(f"{x.sum()}", stacklevel=1)))
    assert [str(item.message) for item in caught if item.category is UserWarning] == list(
        dict.fromkeys(EXPECTED)
    )


@pytest.mark.runs_as_python
def test_a_warning_follows_its_filter():
    model, x = hooked(lambda x: warnings.warn("old", FutureWarning, stacklevel=2)), torch.ones(2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", FutureWarning)
        assert not call_all(model).plan.eager_parts
        assert len(caught) == 1
        warnings.simplefilter("error", FutureWarning)
        with pytest.raises((FutureWarning, lastuse.CaptureError), match="old"):
            model(x)
        warnings.simplefilter("always", FutureWarning)
        for _ in range(3):
            model(x)
    assert [str(item.message) for item in caught if item.category is FutureWarning] == ["old"] * 4


def test_text_that_is_built_in_memory_is_no_write():
    def scaled(x):
        text = io.StringIO()
        text.write("four")
        return x * len(text.getvalue())

    assert lastuse.compile(scaled, whole=True)(torch.ones(1)).item() == 4


@pytest.mark.runs_as_python
def test_a_file_that_a_library_reads_for_the_model_is_read_in_each_call(tmp_path):
    library = {"__name__": "reading", "__file__": "/env/site-packages/reading.py"}
    exec("def read(path):\n with open(path) as file:\n  return float(file.read())", library)
    read, path = library["read"], str(tmp_path / "gain")
    fast = lastuse.compile(lambda x: x * read(path))
    for gain in (2, 3):
        (tmp_path / "gain").write_text(str(gain))
        assert fast(torch.ones(1)).item() == gain
