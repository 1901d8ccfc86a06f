"""From PyTorch code to the IR, and the guards that say when a capture still holds.

A capture runs the model's Python once, on stand-ins that have no data, and records the operators that it
calls. Later calls run the program and skip that Python. So whatever the Python read has become an assumption,
and a *guard* checks each at every call. Take this model:

    class Scale(nn.Module):
        def forward(self, x):
            self.last = x * self.weight * self.gain
            return self.last[:, :LIMIT] if x.size(0) > 4 else self.last

After a call on 8 rows, these are its guards. A call that fails one gets another capture.

    What the Python read       Guard                                             Where
    `x`                        The same dtype, device and rank                   `CallKey` in `jit/cache.py`
    `x.size(0) > 4`            The same sizes; if the rows vary, more than 4     `guards.py`
    `self.gain`, `LIMIT`       The same object, or an equal value                `state.py`
    `self.weight`              The same dtype, shape and strides                 `state.py`
    `forward` itself           The same code, and the same hooks                 `state.py`

The weight's elements need no guard, since it is an input of the program. The assignment to `self.last` is an
*effect*, which `effects.py` undoes after the capture and makes again after every call.

Three steps find what to guard. Before the run, `survey.py` lists the model's tensors and containers. During
the run, `listening.py` is told of each call and each lookup of an attribute, and `reads.py` follows those to
the objects concerned. After it, `StateGuard` keeps what was read. Its quick check compares objects by
identity, and only if that fails does it compare values. What no guard can check, such as the clock
(`outside.py`), and what no effect can repeat, such as a write to a file (`output.py`), ends the capture. The
call then runs as Python.

Start reading at `capture.py`, which leads to `tracing.py` and `run.py`.
"""
