"""Watch a model's Python as it runs, report what it reads to `Reads`, and stop it before it writes.

To *hear* something is to be told of it by a hook. Calls are heard through Python's profiling hook, and
attributes through `attributes.py`. Some calls are *ignored* until they return: imports, logging, finalizers
and cache misses.
"""

from __future__ import annotations

import gc
import logging
import os
import signal
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any, NoReturn, Protocol

from torch import nn

from lastuse.capture.attributes import Attributes, Key
from lastuse.capture.code_names import mentions
from lastuse.capture.containers import namespace_of
from lastuse.capture.disguises import DISGUISED_BUILTINS, LookUp
from lastuse.capture.locks import LOCK_METHODS, HeldLocks
from lastuse.capture.lru_caches import LruCache
from lastuse.capture.output import (
    ASKS_LEVEL,
    HANDLES_RECORD,
    RECORDS_WARNING,
    WritesOutput,
    is_handled,
    is_in_memory,
    is_repeated,
    native_write,
    python_write,
    strict_filters,
    withdraw_warning,
)
from lastuse.capture.outside import (
    HANDING_OVER,
    NATIVE_QUESTIONS,
    PYTHON_QUESTIONS,
    TO_ANOTHER_THREAD,
    caller_outside_stdlib,
    refusal_of,
)
from lastuse.capture.profiling import profile_again, profiling
from lastuse.capture.reachable import is_infrastructure
from lastuse.capture.reads import Reads
from lastuse.capture.survey import Survey
from lastuse.errors import CaptureError
from lastuse.support.patching import shadowed_builtin
from lastuse.support.user_code import Origin, namespace_origin, origin_of

# What these do has no bearing on a result, whatever code they call.
_IGNORED_MODULES = ("importlib._bootstrap", "logging", "warnings", "traceback", "linecache", "inspect")
_LAYERS = ("torch.nn.", "torch.backends.mha")  # the parts of torch whose globals decide what a model computes
_GETS_VARIABLE = os.environ.__getitem__.__code__
_WHOLE_STATE = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__")
_GETS_LEVEL = logging.Logger.getEffectiveLevel.__code__
_IDLE = frozenset({isinstance, len, getattr, hasattr, id, any, all, sys._getframe})  # most native calls
_MOST_STOPS = 100  # of one run, so that a loop which catches everything and tries again comes to an end


class _Stop(BaseException):
    """The exception that ends a refused run. It passes an `except Exception`, whose code must not run
    unheard.
    """


class MissHandler(Protocol):
    """The object that decides how an import runs, and a cached function whose cache misses."""

    def for_real(self) -> AbstractContextManager[None]:
        """Run a block on real tensors."""

    def begin(self, cache: LruCache, frame: FrameType) -> AbstractContextManager[None] | None:
        """Give the context in which a miss runs, or None to trace it."""

    def end(self, cache: LruCache, result: Any) -> None:
        """Take note of what a miss returns."""


def _heard_frame() -> FrameType | None:
    """The frame whose event the profiling hook is handling, if it is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not Listener._hear.__code__:
        frame = frame.f_back
    return frame and frame.f_back


class Listener:
    """The hooks of one run, and what they have found out. A later run that only checks it is not heard.

    `overwritten` are the surveyed attributes that the run assigned before it read them, which need no guard.
    """

    reads: Reads

    def __init__(self, survey: Survey, roots: Iterable[Any]) -> None:
        self.attributes = Attributes(self._look_up, self._assign)
        self.overwritten: set[Key] = set()
        self._survey, self._roots = survey, roots
        self._refusal: CaptureError | None = None  # kept, since the model may catch it
        self._thread: int | None = None  # the one that is heard, unless it is in an ignored call
        self._ignored: FrameType | None = None  # the frame of that call
        self._is_reporting = False  # the ignored call is the model's call of `logging` or `warnings`
        self._may_import = False  # it is an import, and has loaded nothing yet
        self._misses: MissHandler | None = None
        self._filled: LruCache | None = None  # by the ignored call
        self._filling = ExitStack()
        self._cached_code: dict[int, list[LruCache]] = {}
        self._interrupts = _interrupts()
        self._entered: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self._disguised: dict[int, dict[str, Any]] = {}  # the globals of code that calls such a builtin
        self._builtins: tuple[str, ...] = ()  # those that are disguised in this run
        self._patches = ExitStack()
        self._locks = HeldLocks()
        self._stops = 0
        self._has_heard = False

    @contextmanager
    def patching(self, sizes_vary: bool) -> Iterator[None]:
        """Patch attribute access and builtins. The block must span a run and its undoing."""
        self._builtins = tuple(DISGUISED_BUILTINS) if sizes_vary else ("type",)
        if self._has_heard:
            earlier, self.attributes = self.attributes, Attributes()
            self.attributes.foreign |= earlier.foreign
            classes = earlier.classes if threading.active_count() > 1 else []
        else:
            classes = [nn.Module]
        with self.attributes.patching(classes), self._patches:
            for namespace in self._disguised.values():
                self._disguise_builtins(namespace)
            if not self._has_heard:
                self.reads = Reads(self._roots, self.attributes.patch_class)
                self._cached_code = self.reads.caches.by_code
            yield

    @contextmanager
    def hearing(self, misses: MissHandler) -> Iterator[None]:
        """Listen to the block's calls, unless an earlier run was heard.

        Raises `CaptureError` if the run reads something for which there can be no guard.
        """
        if self._has_heard:
            yield
            return
        self._has_heard, self._thread = True, threading.get_ident()
        self._misses = misses
        try:
            with self._filling, profiling(self._hear):
                yield
        except BaseException as error:
            self._locks.release()
            if self._refusal is None or not isinstance(error, _Stop):
                raise
            raise self._refusal.with_traceback(error.__traceback__) from None
        finally:
            self._thread = self._ignored = self._misses = self._filled = None
        if self._refusal:
            raise self._refusal

    def refuse(self, refusal: CaptureError) -> NoReturn:
        """Stop the run. What it does on its way out is heard too, and stopped in turn if it writes."""
        self._refusal = self._refusal or refusal
        self._stops += 1
        if self._ignored is None or self._is_reporting:  # the end of such a call may go unheard
            self._thread, self._ignored, self._is_reporting = threading.get_ident(), None, False
        if self._stops < _MOST_STOPS and (frame := _heard_frame()) is not None:
            profile_again(frame, self._hear)
        raise _Stop

    def _hear(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._thread is None:
            if frame is self._ignored and event == "return":
                self._leave_ignored(frame, arg)
            elif self._is_reporting and event == "call":
                self._hear_report(frame)
            elif self._may_import and frame.f_code.co_name == "_find_and_load_unlocked":
                self._begin_import(frame)
        elif event == "call":
            key = id(frame.f_code)
            if key in self._cached_code and self._begin_fill(frame):
                return
            entered = self._entered.get(key)
            if entered is None or entered[1] is not frame.f_globals:
                self._enter(frame)
        elif event == "c_call" and arg not in _IDLE:
            if what := native_write(arg):
                self._hear_write(frame, what, arg.__self__)
            if arg in NATIVE_QUESTIONS:
                self._hear_question(frame, arg)
            elif arg.__name__ in LOCK_METHODS:
                self._locks.hear_native(frame, arg)
            elif arg is warnings.warn and origin_of(frame) is not Origin.MACHINERY:
                self._report(self.reads.answer, "the filters of warnings", strict_filters)
            elif reason := refusal_of(frame, arg):
                self.refuse(CaptureError(reason))
        elif event == "return" and self._locks.has_semaphores and frame.f_code.co_name in LOCK_METHODS:
            self._locks.hear_return(frame, arg)

    def _hear_question(self, asker: FrameType, ask: Callable[[], Any]) -> None:
        if origin_of(asker) is Origin.USER:
            self._report(self.reads.answer, f"{ask.__name__}()", ask)

    def _hear_write(self, frame: FrameType, what: str, stream: Any = None) -> None:
        writer = caller_outside_stdlib(frame)
        is_scratch = is_in_memory(stream) and not self.reads.has_reached(stream)
        if not is_scratch and not is_infrastructure(writer.f_globals.get("__name__")):
            self.refuse(WritesOutput(what))

    def _hear_report(self, frame: FrameType) -> None:
        """A record that is dropped needs only a guard. So does a warning that Python gives once."""
        code = frame.f_code
        if code is RECORDS_WARNING:
            if withdraw_warning(frame):
                self.refuse(WritesOutput("warns of a tensor's value"))
            if origin_of(caller_outside_stdlib(frame)) is Origin.USER and is_repeated(frame):
                self.refuse(WritesOutput('warns under the filter "always"'))
        elif code is ASKS_LEVEL:
            logger, level = frame.f_locals["self"], frame.f_locals["level"]
            self.reads.answer(
                f"level {level} of the logger {logger.name}", partial(logger.isEnabledFor, level)
            )
        elif code is _GETS_LEVEL and frame is self._ignored:
            logger = frame.f_locals["self"]
            self.reads.answer(f"the level of the logger {logger.name}", logger.getEffectiveLevel)
        elif code is HANDLES_RECORD:
            logger, level = frame.f_locals["self"], frame.f_locals["record"].levelno
            if is_handled(logger, level):
                self.refuse(WritesOutput(f"logs to {logger.name!r}"))
            path = f"the handlers for level {level} of the logger {logger.name}"
            self.reads.answer(path, partial(is_handled, logger, level))

    def _begin_fill(self, frame: FrameType) -> bool:
        """Whether `frame` is a cache's miss that runs on real tensors, and is ignored."""
        assert self._misses is not None
        self._thread = None
        cache = self.reads.caches.missed(frame.f_code)
        context = None if cache is None else self._misses.begin(cache, frame)
        if context is None:
            self._thread = threading.get_ident()
            return False
        self._filling.enter_context(context)
        self._ignored, self._filled = frame, cache
        return True

    def _begin_import(self, frame: FrameType) -> None:
        assert self._misses is not None
        self._may_import = False
        if _has_models_code(caller_outside_stdlib(frame)):
            self._filling.enter_context(self._misses.for_real())

    def _enter(self, frame: FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        module = str(namespace.get("__name__"))
        if what := python_write(frame):
            self._hear_write(frame, what)
        elif module in _IGNORED_MODULES or code.co_name == "__del__" or code in self._interrupts:
            self._thread, self._ignored = None, frame
            self._may_import = module == "importlib._bootstrap"
            if module in ("logging", "warnings") and _has_models_code(caller_outside_stdlib(frame)):
                self._is_reporting = True
                self._hear_report(frame)
        elif (ask := PYTHON_QUESTIONS.get(code)) is not None:
            self._hear_question(frame.f_back or frame, ask)
        elif code is _GETS_VARIABLE:
            if _has_models_code(caller_outside_stdlib(frame)):
                self._report(self.reads.variable, frame.f_locals["key"])
        elif code in HANDING_OVER:
            if origin_of(caller_outside_stdlib(frame)) is Origin.USER:
                self.refuse(CaptureError(TO_ANOTHER_THREAD))
        else:
            self._entered[id(code)] = code, namespace
            self._locks.hear_entry(code)
            if _has_models_code(frame):
                self._report(self.reads.code, code, namespace)
                is_new = id(namespace) not in self._disguised and origin_of(frame) is not Origin.MACHINERY
                if is_new and not mentions(code).globals.isdisjoint(self._disguises(namespace)):
                    self._disguised[id(namespace)] = namespace
                    self._disguise_builtins(namespace)

    def _disguise_builtins(self, namespace: dict[str, Any]) -> None:
        for name, disguise in self._disguises(namespace).items():
            self._patches.enter_context(shadowed_builtin(namespace, name, disguise))

    def _disguises(self, namespace: dict[str, Any]) -> dict[str, Any]:
        """The builtins that are replaced in a module. The user's code is heard looking up computed names."""
        found = {name: DISGUISED_BUILTINS[name] for name in self._builtins}
        if namespace_origin(namespace) is Origin.USER:
            found |= {function.__name__: LookUp(function, self._hear_name) for function in (getattr, hasattr)}
        return found

    def _hear_name(self, name: str) -> None:
        if self._thread == threading.get_ident():
            self._report(self.reads.name, name)

    def _leave_ignored(self, frame: FrameType, result: Any) -> None:
        if self._refusal is None:
            if self._filled is not None and self._misses is not None:
                self._report(self._misses.end, self._filled, result)
            self._report(self._filling.close)
        self._thread, self._ignored = threading.get_ident(), None
        self._filled, self._is_reporting, self._may_import = None, False, False
        if frame.f_code.co_name == "_find_and_load" and _has_models_code(
            importer := caller_outside_stdlib(frame)
        ):
            self._report(self.reads.code, importer.f_code, importer.f_globals)

    def _look_up(self, owner: Any, name: str, frame: FrameType) -> None:
        if self._thread is None or id(owner) not in self.reads.owners:
            return
        if name not in _WHOLE_STATE:
            self.attributes.known.add((id(owner), name))
            self._report(self.reads.attribute, owner, name)
        elif not str(frame.f_globals.get("__name__")).startswith(("torch.", "lastuse.")):
            self._report(self.reads.attribute, owner, None)

    def _assign(self, owner: Any, name: str) -> None:
        """An assignment that could not be repeated as an effect counts as a lookup."""
        key = id(owner), name
        if self._thread is None or id(owner) not in self.reads.owners or key in self.attributes.known:
            return
        self.attributes.known.add(key)
        namespace = namespace_of(owner)
        is_described = hasattr(getattr(type(owner), name, None), "__set__")
        if id(namespace) in self._survey.holders and not is_described:
            self.overwritten.add((id(namespace), name))
            self._report(self.reads.mention, {name})
        else:
            self._report(self.reads.attribute, owner, name)

    def _report(self, note: Callable[..., None], *what: Any) -> None:
        self._thread = None
        try:
            note(*what)
        except CaptureError as refusal:
            self.refuse(refusal)
        finally:
            self._thread = threading.get_ident()


def _interrupts() -> list[CodeType]:
    """The code that Python may call at any moment: for a signal, a collection or an object's death."""
    handlers = [*map(signal.getsignal, signal.valid_signals()), *gc.callbacks, weakref.finalize.__call__]
    return [code for handler in handlers if (code := getattr(handler, "__code__", None))]


def _has_models_code(frame: FrameType) -> bool:
    """The user's, a library's, or that of torch's layers."""
    module = str(frame.f_globals.get("__name__"))
    if origin_of(frame) is Origin.MACHINERY:
        return module.startswith(_LAYERS)
    return not is_infrastructure(module) and not module.startswith("numpy.")
