"""Models of timm, torchvision and diffusers with default options, against eager.

    python benchmarks/vision.py [LIBRARY or MODEL ...] [--task inference|training] [--loop] [--time ROUNDS]

Weights are random. Memory is the growth of the resident set in a call, as the operating system counts it.
`--time` measures time instead, and needs the machine to itself. Training is a `train_step`, or with `--loop`
a call under `train=True` with the loss and `backward()` outside it.

torchvision, which timm imports, needs its own build of torch, and so an environment of its own:

    python -m venv /tmp/vision && /tmp/vision/bin/pip install torch torchvision timm diffusers -e .
"""

import argparse
import sys
import warnings
from collections import defaultdict
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch import nn

import lastuse
from lastuse.capture.trees import Flattened
from lastuse.measuring import memory, sides, timing

TASKS = ("inference", "training")
TOLERANCE = 1e-3


def images(batch, side):
    return (torch.randn(batch, 3, side, side),)


def of_timm(name, batch, side=224):
    import timm

    return timm.create_model(name), images(batch, side)


def classifier(name, batch, side=224):
    from torchvision.models import get_model

    return get_model(name), images(batch, side)


def segmenter(name, batch, side):
    from torchvision.models import get_model

    return get_model(name, weights_backbone=None), images(batch, side)


def of_clips(name, batch, frames, side):
    from torchvision.models import get_model

    return get_model(name), (torch.randn(batch, 3, frames, side, side),)


def detector(name, batch, side, **options):
    """Its batch norms get real statistics, or the features vanish and rounding picks among equal scores."""
    from torchvision.models import get_model

    model = get_model(name, weights_backbone=None, num_classes=8, min_size=side, max_size=side, **options)
    boxes = torch.tensor([[0.1, 0.1, 0.5, 0.6], [0.4, 0.3, 0.9, 0.8]]) * side
    targets = [{"boxes": boxes.clone(), "labels": torch.tensor([1, 2])} for _ in range(batch)]
    pictures = torch.rand(batch, 3, side, side)
    torch.optim.swa_utils.update_bn([model.transform(list(pictures))[0].tensors], model.backbone)
    return model, (list(pictures), targets)


def unet():
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(32, 64, 64),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=32,
    )
    return model, (*images(8, 64), torch.arange(8))


def conditional_unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(64, 128),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=64,
        attention_head_dim=2,
    )
    return model, (torch.randn(8, 4, 32, 32), torch.arange(8), torch.randn(8, 16, 64))


def autoencoder():
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        block_out_channels=(32, 32, 64),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
    )
    return model, images(4, 128)


def diffusion_transformer():
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=4, attention_head_dim=48, num_layers=4)
    return model, (torch.randn(16, 4, 32, 32), torch.arange(16), torch.arange(16))


MODELS = {
    "timm": {
        "resnet26d": partial(of_timm, "resnet26d", 8, 192),
        "efficientnet_b0": partial(of_timm, "efficientnet_b0", 8),
        "regnety_004": partial(of_timm, "regnety_004", 16),
        "convnext_atto": partial(of_timm, "convnext_atto", 16),
        "vit_tiny": partial(of_timm, "vit_tiny_patch16_224", 12),
        "mobilevit_xxs": partial(of_timm, "mobilevit_xxs", 8),
        "pvt_v2_b0": partial(of_timm, "pvt_v2_b0", 12),
    },
    "torchvision": {
        "resnet18": partial(classifier, "resnet18", 16),
        "mobilenet_v2": partial(classifier, "mobilenet_v2", 8),
        "squeezenet": partial(classifier, "squeezenet1_1", 16),
        "shufflenet": partial(classifier, "shufflenet_v2_x1_0", 16),
        "lraspp": partial(segmenter, "lraspp_mobilenet_v3_large", 4, 384),
        "r3d_18": partial(of_clips, "r3d_18", 2, 8, 112),
        "fcos": partial(detector, "fcos_resnet50_fpn", 2, 384),
        "faster_rcnn": partial(
            detector, "fasterrcnn_mobilenet_v3_large_fpn", 4, 384, box_batch_size_per_image=64
        ),
    },
    "diffusers": {
        "unet": unet,
        "conditional_unet": conditional_unet,
        "autoencoder": autoencoder,
        "dit": diffusion_transformer,
    },
}


def loss_of(result):
    floats = (leaf for leaf in Flattened(result).leaves if getattr(leaf, "requires_grad", False))
    return sum(leaf.square().mean() for leaf in floats)


def in_loop(model, args, function):
    def step(*args):
        (loss := loss_of(function(*args))).backward()
        return loss

    return sides.training(model, args, step)


def both_sides(model: nn.Module, args, task, loop):
    """Eager's way to make the call, and lastuse's."""
    if task == "inference":
        return sides.eager(model.eval(), args, False), sides.planned(model, args, False)
    eager = in_loop(model.train(), args, model)
    if not loop:
        return eager, sides.planned(model, args, True, loss=lambda model, *args: loss_of(model(*args)))
    fast = lastuse.compile(model, train=True)
    side = in_loop(model, args, fast)
    return eager, sides.Side(side.call, lambda: (side.release(), fast.release()), fast)


class Outcome(NamedTuple):
    """lastuse's memory or time as a ratio to eager's, and how far its results are from eager's."""

    ratio: float
    error: float
    text: str


def measure(build, task, options):
    torch.manual_seed(0)
    eager, planned = both_sides(*build(), task, options.loop)
    error = sides.error(planned.call(), eager.call(), task == "training")
    plan = planned.planned.plan
    if plan.eager_parts or options.loop:  # the second call is planned for the results that got gradients
        planned.call()
    if options.time:
        timings = timing.interleaved({"eager": eager.call, "planned": planned.call}, options.time)
        theirs, ours = (item.seconds for item in timings.values())
        text = f"{ours:.2f} s of {theirs:.2f}"
    else:
        planned.release()
        ours = memory.working_bytes(planned.call, warm_ups=0)
        planned.release()
        theirs = memory.working_bytes(eager.call, warm_ups=0)
        text = f"{ours >> 20} MiB of {theirs >> 20}"
    planned.release()
    modelled = f"modelled {plan.peak_bytes >> 20} of {plan.eager_bytes >> 20}, {plan.slowdown:.2f}x the time"
    return Outcome(ours / theirs, error, f"{text}; {'in parts' if plan.eager_parts else modelled}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of libraries ({', '.join(MODELS)}) or of models")
    parser.add_argument("--task", choices=TASKS, help="only this one")
    parser.add_argument("--loop", action="store_true", help="train through train=True")
    parser.add_argument("--time", type=int, metavar="ROUNDS", help="measure time instead of memory")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if not options.time:
        memory.steady_malloc()
    ratios, wrong = defaultdict(list), []
    for library, models in MODELS.items():
        chosen = [name for name in models if not options.names or {library, name} & set(options.names)]
        for name in chosen:
            for task in [options.task] if options.task else TASKS:
                ratio, error, text = measure(models[name], task, options)
                print(f"{name:17} {task:9} {ratio:.2f}  {text}; off by {error:.0e}", flush=True)
                ratios[task, library].append(ratio)
                ratios[task, "all"].append(ratio)
                wrong += [] if error <= TOLERANCE else [f"{name} in {task}"]
    for (task, library), found in sorted(ratios.items()):
        print(f"{task}, {library}: median {median(found):.2f} of eager's, worst {max(found):.2f}")
    sys.exit(f"Results differ from eager's: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
