"""lastuse against eager PyTorch, Inductor, ONNX Runtime and Static Runtime, interleaved in one process.

python benchmarks/speed.py time deep-and-wide-1 minilm-1x16 resnet50
python benchmarks/speed.py time --dtype bfloat16
python benchmarks/speed.py time timm:convnext_tiny:1 timm:deit_small_patch16_224:16
python benchmarks/speed.py memory resnet50 gpt2-train
python benchmarks/speed.py train
python benchmarks/speed.py threads
"""

import argparse
import multiprocessing
import os
import threading
import time
from functools import partial
from statistics import geometric_mean

import peers
import torch
import workloads
from process import new_process

import lastuse
from lastuse.devices.cpu import arena
from lastuse.measuring import memory, sides
from lastuse.measuring.timing import interleaved

MIB = 1 << 20
MODELS = {
    **{f"deep-and-wide-{batch}": partial(peers.deep_and_wide, batch) for batch in (1, 8, 20)},
    "minilm-1x16": partial(workloads.minilm, 1, 16),
    **{name: getattr(workloads, name.replace("-", "_")) for name in workloads.INFERENCE},
}
PEERS = {"eager": peers.eager, "inductor": peers.inductor, "onnxruntime": peers.onnx_runtime}
SPAWN = multiprocessing.get_context("spawn")


def planned(model, args, name, **options):
    fast = lastuse.compile(model, args, **options)
    return lambda: fast(*args)


OURS = {"lastuse": planned, "lastuse frozen": partial(planned, freeze=True)}
TRAINERS = {"inductor": sides.inductor, "lastuse": partial(sides.planned, budget="520MiB")}


def of_timm(name):
    """`timm:MODEL:BATCH`, with random weights."""
    import timm

    _, architecture, batch = name.split(":")
    torch.manual_seed(0)
    model = timm.create_model(architecture).eval()
    return model, (torch.randn(int(batch), *model.default_cfg["input_size"]),)


def in_dtype(model, args, dtype):
    return model.to(dtype), tuple(item.to(dtype) if item.is_floating_point() else item for item in args)


def prepared(name, dtype):
    """Every side's call, checked against eager's result. ONNX Runtime has no half precision on a CPU."""
    model, args = in_dtype(*(MODELS[name]() if name in MODELS else of_timm(name)), dtype)
    makers = {**PEERS, **({"static runtime": peers.static_runtime} if "wide" in name else {}), **OURS}
    if dtype != torch.float32:
        del makers["onnxruntime"]
    elif name in workloads.INFERENCE or name not in MODELS:  # `budgets.py` times these without freezing
        del makers["lastuse"]
    calls, results = {}, {}
    for side, make in makers.items():
        start = time.perf_counter()
        calls[side] = make(model, args, name)
        seconds = time.perf_counter() - start
        results[side] = [torch.as_tensor(calls[side]())]
        error = sides.error(results[side], results["eager"], train=False)
        print(
            f"{name}: {side} is ready in {seconds:.1f} s, and differs from eager by {error:.0e}", flush=True
        )
        assert error < (1e-3 if dtype == torch.float32 else 0.1)
    return calls


def compare(name, calls, rounds):
    """Prints the times, and returns the frozen model's as a ratio to the fastest peer's."""
    timings = interleaved(calls, rounds)
    for side, timing in timings.items():
        low, high = timing.spread
        print(
            f"{name:17} {side:15} {timing.seconds * 1e3:10.4f} ms  {timing.ratio:.2f} ({low:.2f}-{high:.2f})"
        )
    best = min(timing.ratio for side, timing in timings.items() if side not in OURS)
    ratio = timings["lastuse frozen"].ratio / best
    print(f"{name}: {ratio:.2f} of the fastest peer", flush=True)
    return ratio


def time_models(names, rounds, dtype):
    ratios, threads = [], torch.get_num_threads()
    for name in names:
        torch.set_num_threads(1 if "wide" in name else threads)
        torch.compiler.reset()
        ratios.append(compare(name, prepared(name, dtype), rounds))
    print(f"geometric mean {geometric_mean(ratios):.2f} of the fastest peer, worst {max(ratios):.2f}")


def working_bytes(name, side):
    if name == "gpt2-train":
        step = TRAINERS[side](*workloads.gpt2_train(), train=True)
        return memory.working_bytes(step.call, step.release)
    makers = {**PEERS, **OURS, "onnxruntime": partial(peers.onnx_runtime, lean=True)}
    with torch.no_grad():
        return memory.working_bytes(makers[side](*MODELS[name](), name), arena.release)


def measure_memory(names, chosen):
    """Each side in a process of its own."""
    os.environ.update(memory.ENVIRONMENT)
    for name in names:
        for side in chosen or (TRAINERS if name == "gpt2-train" else (*PEERS, "lastuse frozen")):
            with new_process() as process:
                size = process.submit(working_bytes, name, side).result()
            print(f"{name:17} {side:15} {size / MIB:7.1f} MiB", flush=True)


def time_training(rounds, dtype):
    """Against Inductor in float32, and else against eager."""
    model, args = in_dtype(*workloads.gpt2_train(), dtype)
    makers = TRAINERS if dtype == torch.float32 else {"eager": sides.eager, "lastuse": sides.planned}
    calls = {side: make(model, args, train=True).call for side, make in makers.items()}
    for side, timing in interleaved(calls, rounds).items():
        low, high = timing.spread
        print(f"gpt2-train {side:9} {timing.seconds:.2f} s  {timing.ratio:.2f} ({low:.2f}-{high:.2f})")


def serve(workers, barrier, served, rounds):
    """Each worker is a thread that calls the model for a second in each round."""
    torch.set_num_threads(1)
    call = planned(*MODELS["minilm-1x16"](), "", freeze=True)

    def work(results):
        torch.set_num_threads(1)
        start, calls = time.perf_counter(), 0
        while time.perf_counter() < start + 1:
            call()
            calls += 1
        results.append(calls / (time.perf_counter() - start))

    for count in workers * rounds:
        barrier.wait()
        results = []
        threads = [threading.Thread(target=work, args=(results,)) for _ in range(count)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        served.put((count, sum(results)))


def compare_threads(rounds):
    """Two processes take turns: one thread in each, and then two threads in the first."""
    barrier, served = SPAWN.Barrier(2), SPAWN.Queue()
    for workers in ((1, 2), (1, 0)):
        SPAWN.Process(target=serve, args=(workers, barrier, served, rounds)).start()
    rates = [served.get() for _ in range(4 * rounds)]
    threads, processes = (sum(rate for count, rate in rates if count == kind) / rounds for kind in (2, 1))
    print(
        f"calls a second: two threads {threads:.0f}, two processes {processes:.0f}: {threads / processes:.2f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["time", "memory", "train", "threads"])
    parser.add_argument("models", nargs="*", default=list(workloads.INFERENCE), help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", type=partial(getattr, torch), default=torch.float32)
    parser.add_argument("--side", action="append", help="measure the memory of only this side")
    options = parser.parse_args()
    known = {*MODELS, "gpt2-train"} if options.what == "memory" else set(MODELS)
    if unknown := {name for name in options.models if not name.startswith("timm:")} - known:
        parser.error(f"there is no model {min(unknown)}")
    if options.what == "time":
        with torch.no_grad():
            time_models(options.models, options.rounds, options.dtype)
    elif options.what == "memory":
        measure_memory(options.models, options.side)
    elif options.what == "train":
        time_training(options.rounds, options.dtype)
    else:
        compare_threads(options.rounds)


if __name__ == "__main__":
    main()
