"""Auditing the inputs of custom operators, by watching their kernels from inside."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lastuse.diagnose.tensors import storage_of, tensors_in
from lastuse.diagnose.unread.evidence import Evidence, Fault, Owner, Site, Use
from lastuse.diagnose.unread.layers import for_native_kernel, for_python_kernel
from lastuse.diagnose.unread.ledger import Role, role_of
from lastuse.diagnose.unread.reads import ReadTracker, by_name, storage_keys
from lastuse.internals import DisableTorchFunction, DispatchKeySet, OpOverload, body_address, python_backend
from lastuse.ops.registry import declared
from lastuse.support.user_code import user_line


class OperatorAudit:
    """The part of the audit that runs custom operators and judges which inputs they read."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence

    def run(self, caller: ReadTracker, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run the kernel once, from below autograd, and tell `caller` how it used the inputs."""
        with DisableTorchFunction():
            arguments = by_name(op, args, kwargs)
            watch = ReadTracker(storage_keys(arguments), self.run)
            backend = python_backend(op, tensors_in(arguments))
            if backend is None:
                return self._run_unseen(caller, op, args, kwargs)
        with for_python_kernel(op), watch.over_python():
            result = op.redispatch(DispatchKeySet(backend), *args, **kwargs)
        watch.note_result(result)
        for key in watch.uses:
            caller.note([key], watch.use_of(key))
        with DisableTorchFunction():
            self._judge(op, arguments, watch)
        return result

    def _run_unseen(
        self, caller: ReadTracker, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        arguments = by_name(op, args, kwargs)
        caller.note_call(op, arguments)
        if storage_keys(arguments):
            self._evidence.unseen[f"inside {op.name()}, whose kernel is native"] += 1
        with for_native_kernel():
            return op(*args, **kwargs)

    def _judge(self, op: OpOverload, arguments: dict[str, Any], watch: ReadTracker) -> None:
        if watch.blind_spot:
            self._evidence.unseen[f"what {op.name()} reads, because it uses {watch.blind_spot}"] += 1
        source = user_line()
        keys = {name: storage_keys(value) for name, value in arguments.items()}
        for name in filter(keys.__getitem__, keys):
            site = Site(f"{op.name()}.{name}", source, Owner.OPERATOR, scope=f"{op.name()}.{name}")
            use = max(map(watch.use_of, keys[name]))
            if name in declared(op).shape_only:
                # A storage that is also passed as another input may have been read as that one.
                shared = {
                    key for other in keys if other not in declared(op).shape_only for key in keys[other]
                }
                if any(watch.uses[key] is Use.DATA for key in keys[name] if key not in shared):
                    self._evidence.tally(site, Fault.FALSE_DECLARATION).count += 1
            elif use is Use.DATA:
                self._evidence.read_scopes.add(site.scope)
            else:
                tally = self._evidence.tally(site, Fault.UNREAD)
                tally.count += 1
                tally.use = max(tally.use, use)
                tally.bytes = max(tally.bytes, _bytes_beside_weights(arguments[name]))


def _bytes_beside_weights(value: object) -> int:
    storages = [storage_of(t) for t in tensors_in(value) if role_of(t, Role.INPUT) is not Role.WEIGHT]
    return sum(
        {body_address(storage): storage.nbytes() for storage in storages if storage is not None}.values()
    )
