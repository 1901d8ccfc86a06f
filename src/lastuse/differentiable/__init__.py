"""Planned calls that autograd can go back through: what `train=True` makes of a call with gradients on.

    fast = lastuse.compile(model, train=True)
    out = fast(tokens, labels=tokens)    # 1, 2 and 3
    out.loss.backward()                  # 4
    out.logits.argmax(-1)                # 5

1. The capture has forward, and backward from every result that can have a gradient. Those are the *seeds*,
   here the loss and the logits. `split.py` takes it apart.
2. `choice.py` guesses which seeds the caller will use, at first the loss, and `seeds.py` drops the rest of
   backward. `program.py` joins the two in one function, with a *cut* where control returns to the caller. If
   backward is linear in the loss's gradient (`linearity.py`), it can instead run *ahead* from a gradient of
   1. That needs no cut, so one loop can span forward and backward.
3. `call.py` runs the plan up to the cut, and gives autograd one node for the whole call. A `PendingCall` in
   `pending.py` keeps what crosses the cut.
4. That node runs the rest of the plan, which adds to each `.grad` (`gradients.py`), or scales the gradients
   that were made ahead. If the guess was wrong, it *replays* the call with another plan. What no plan gives,
   such as a second derivative, comes from a *rerun* of the model's own Python (`rerun.py`, `links.py`).
5. Large logits were not returned whole. They are *deferred* (`deferred.py`): a thunk (`thunks.py`) makes
   them from the last hidden state when they are first read.

Steps 4 and 5 read tensors that the caller could have changed since the call. `jit/changes.py` notices that.
"""
