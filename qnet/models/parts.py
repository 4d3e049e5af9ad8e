"""Small pieces that stems, blocks and heads share."""

from collections import OrderedDict

from torch import nn

from qnet.nn.norm import BatchNorm


def chain(**modules: nn.Module | None) -> nn.Sequential:
    """The modules in order, under these names. `None` is left out."""
    return nn.Sequential(OrderedDict((k, m) for k, m in modules.items() if m is not None))


def conv(channels_in: int, channels_out: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(channels_in, channels_out, size, stride, size // 2, bias=False)


def pooled_shortcut(channels_in: int, channels_out: int, stride: int) -> nn.Module:
    """An average pool where the size changes, and a 1×1 convolution where the channels do.

    The pool rounds up, as a padded convolution with the same stride does on odd sizes.
    """
    projects = channels_in != channels_out
    return chain(
        pool=nn.AvgPool2d(stride, ceil_mode=True, count_include_pad=False) if stride > 1 else None,
        conv=conv(channels_in, channels_out, 1) if projects else None,
        bn=BatchNorm(channels_out) if projects else None,
    )
