"""What the title of a layer table's column means."""

import re
from dataclasses import dataclass
from difflib import get_close_matches

SIDES = ("top", "left", "bottom", "right")  # in the order of ONNX's `pads`
# The parameters that have no default, each with its usual title.
REQUIRED = {name: name for name in ("in_channels", "out_channels", "size", "kernel")}
REQUIRED["size"] = "height"


@dataclass(frozen=True)
class Column:
    parameter: str
    part: str = ""  # "h", "w" or a side. Without one, the column gives the whole parameter

    def __str__(self) -> str:
        if self.parameter == "size" and self.part:
            return "height" if self.part == "h" else "width"
        return f"{self.parameter}_{self.part}".rstrip("_")


# Parameters that a table's layers have only one value of, and the ways to write that.
_NO = "false|no|none|0"
FIXED = {
    "bias": _NO,
    "activation": f"{_NO}|linear|identity",
    "transposed": _NO,
    "output_padding": "0+",
    "padding_mode": "zeros?|constant",
    "dtype": "(torch)?(f32|fp32|float|float32)",
}

_WHOLE = {
    "name": "name layer layername node nodename",
    "type": "type op optype operator operation layertype kind",
    "batch": "batch batchsize mb minibatch bs",
    "in_channels": "inchannels inputchannels channelsin inch inc cin ci ic inplanes",
    "out_channels": "outchannels outputchannels channelsout outch outc cout co oc outplanes "
    "filters numfilters numoutput",
    "groups": "groups group numgroups ngroups featuregroupcount",
    "count": "count repeat repeats occurrences",
    "size": "size insize inputsize imagesize resolution",
    "output": "outsize outputsize",
    "kernel": "kernel kernelsize kernelshape ksize filtersize",
    "stride": "stride strides",
    "dilation": "dilation dilations dilationrate",
    "pad": "pad pads padding paddings",
    "auto_pad": "autopad",
    "bias": "bias usebias hasbias",
    "activation": "activation",
    "transposed": "transposed",
    "output_padding": "outputpadding",
    "padding_mode": "paddingmode",
    "dtype": "dtype datatype precision",
}
# What may stand before the name of an axis. `dh` is left out, since benchdnn counts it from 0.
_BY_AXIS = {
    "size": "i in input image",
    "output": "o out output",
    "kernel": "k kernel kernelsize filter",
    "stride": "s stride strides",
    "dilation": "dilation dilations",
    "pad": "p pad pads padding",
}
_AXES = {"h": "h", "height": "h", "y": "h", "w": "w", "width": "w", "x": "w"}
_TITLES = {
    **{title: Column(name) for name, titles in _WHOLE.items() for title in titles.split()},
    **{title: Column("size", _AXES[title]) for title in ("h", "height", "w", "width")},
    **{
        title: Column(name, axis)
        for name, stems in _BY_AXIS.items()
        for stem in stems.split()
        for word, axis in _AXES.items()
        for title in (stem + word, word + stem)[: 1 + (len(stem) > 1)]
    },
    **{stem + side: Column("pad", side) for stem in ("pad", "pads", "padding") for side in SIDES},
}
_PARAMETER = re.compile(
    r"pad|strid|dilat|atrous|kern|filter|group|chan|batch|height|width|depth|shape|size|transpos"
    r"|deconv|pool|multiplier|layout|format|dims?\b|\b(in|out)(put)?\b"
    r"|^([a-z]|[dkops]d|d[hw]|rate)$"
)
# A title that ends so tells of a measurement or a note, as `kernel time (ms)` does.
_REMARK = re.compile(
    r"\b(time|latency|bandwidth|[mµun]s|[kmg]?(fl)?ops|macs|bytes|[kmg]i?b|name|notes?|comments?)$"
)


def column_of(title: str) -> Column | None:
    return _TITLES.get(_words(title).replace(" ", ""))


def looks_like_a_parameter(title: str) -> bool:
    """Of a title that is not understood. To ignore such a column could build another layer."""
    words = _words(title)
    is_misspelt = len(words) > 4 and get_close_matches(words.replace(" ", ""), _TITLES, 1, 0.8)
    return bool(_PARAMETER.search(words) or is_misspelt) and not _REMARK.search(words)


def _words(title: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", title.lower()))
