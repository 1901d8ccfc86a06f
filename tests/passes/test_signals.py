"""Loops run along a signal, through its framing and through an overlap-add."""

import pytest
import torch
from checks import allocated_peak, check, check_training
from torch import nn
from torch.nn import functional as F

import lastuse

LENGTH = 1 << 18
SIGNAL_BYTES = 4 * LENGTH
WINDOW = torch.hann_window(128)


def signal(length=LENGTH):
    return [torch.randn(1, length)]


def spectrogram(x, hop=32, **options):
    return torch.stft(x, 128, hop, window=WINDOW, return_complex=True, **options)


def there_and_back(x, hop=32, **options):
    frames = spectrogram(x, hop)
    return torch.istft(frames * frames.abs().sigmoid(), 128, hop, window=WINDOW, **options)


def folded(x):
    frames = F.unfold(x[:, None, None], (1, 128), stride=(1, 32)).tanh()
    return F.fold(frames, (1, LENGTH), (1, 128), stride=(1, 32))[:, 0, 0, 48:-48]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: spectrogram(x).abs().sum(1),
        lambda x: spectrogram(x[0], 50, pad_mode="constant").abs().amax(0),
        lambda x: F.pad(x[0], (100, 0)).unfold(0, 100, 40).square().mean(1),
    ],
)
def test_features_of_frames_need_no_padded_copy(function):
    check(function, signal, 1e-5, calls=1, budget=SIGNAL_BYTES // 2)


@pytest.mark.parametrize(
    "function", [there_and_back, lambda x: there_and_back(x, 50, length=LENGTH - 77), folded]
)
def test_an_overlap_add_takes_little_beside_its_result(function):
    fast, args = check(function, signal, 1e-5, calls=1, budget=2 * SIGNAL_BYTES, whole=True), signal()
    assert allocated_peak(lambda: fast(*args)) <= 2 * SIGNAL_BYTES


def test_tiles_that_share_rows_without_a_halo_do_not_overwrite_them():
    def shortened(x):
        options = {"n_fft": 128, "hop_length": 100, "window": torch.ones(128), "normalized": True}
        return torch.istft(torch.stft(x, return_complex=True, **options) * 2, length=95_003, **options)

    check(shortened, lambda: signal(100_003), 1e-5, calls=1, budget="min")


def test_exact_has_eagers_bits():
    check(there_and_back, lambda: signal(4000), exact=True, whole=True)


def test_training_through_both_is_eagers():
    model = nn.ParameterList([torch.randn(4000)])
    check_training(model, lambda: signal(4000), lambda model, x: there_and_back(x * model[0]).square().mean())


def test_windows_that_leave_gaps_raise_eagers_error():
    fast = lastuse.compile(lambda x, window: torch.istft(spectrogram(x), 128, 32, window=window), whole=True)
    fast(*signal(4000), WINDOW)
    with pytest.raises(RuntimeError, match="window overlap add min"):
        fast(*signal(4000), WINDOW * (torch.arange(128) < 16))


@pytest.mark.parametrize(
    ("shape", "strides", "offset"),
    [((9, 4), (2, 1), None), ((5, 4), (2, 1), None), ((9, 4), (1, 2), None), ((9, 4), (2, 1), 1)],
)
def test_other_strided_views_are_eagers(shape, strides, offset):
    check(lambda x: (x * 2).as_strided(shape, strides, offset) + 1, lambda: [torch.randn(21)])
