"""Schedules, durations, descriptors and layer tables, as people type and save them."""

from contextlib import suppress
from random import Random

import pytest
from generators import random_schedule, random_task
from hypothesis import given
from hypothesis import strategies as st

import tilestep
from tilestep import InputError, Schedule
from tilestep.plugin.importers.descriptor import parse_descriptor
from tilestep.plugin.importers.table import parse_table
from tilestep.plugin.options import parse_duration
from tilestep.schedules.conv.problem import Window
from tilestep.schedules.limits import MOST_TABLE_LAYERS

CLEAN = "name,in_channels,out_channels,height,kernel,stride,pad,count\na,3,8,12,3,2,1,2\nb,8,8,6,1,1,0,1\n"


@given(st.integers(0, 1 << 32))
def test_a_schedule_survives_its_text_form(seed):
    random = Random(seed)
    schedule = random_schedule(random, random_task(random))
    assert (
        Schedule.parse(str(schedule))
        == Schedule.parse(str(schedule).upper().replace(",", " , "))
        == schedule
    )


@pytest.mark.parametrize(
    ("parse", "pieces"),
    [
        (
            Schedule.parse,
            ["tile", "registers", "winograd", "(", ")", ",", "=", "k", "self", "4", " ", "²"],
        ),
        (parse_duration, ["1", "0", ".", "m", "s", "h", " ", "e", "-", "inf", "nan", "\n"]),
        (
            parse_descriptor,
            ["mb", "ic", "oc", "ih", "oh", "kh", "sh", "g", "iw", "n", "_", "0", "3", "999999999"],
        ),
        (
            lambda text: parse_table(text, "t.csv"),
            [CLEAN, ",", ";", "\n", '"', "0", "7", "\0", "x"],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
@given(data=st.data())
def test_any_text_parses_or_gets_an_input_error(parse, pieces, data):
    with suppress(InputError):
        assert parse("".join(data.draw(st.lists(st.sampled_from(pieces), max_size=14)))) is not None


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("90s", 90), ("2m", 120), ("1m 30s", 90), ("1.5H", 5400), (0.5, 0.5)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-3", "soon", "1 2", "inf", float("nan")])
def test_bad_durations(text):
    with pytest.raises(InputError, match="positive duration"):
        parse_duration(text)


def test_descriptors_follow_benchdnn():
    assert parse_descriptor("mb1ic64ih56oc64kh3ph1").windows == (Window(56, 56, 3, pad=1),) * 2
    layer = parse_descriptor('g2ic8iw20_oc4ow10kw3sw2dw1n"a b"')
    assert (layer.name, layer.batch, layer.groups) == ("a b", 2, 2)
    assert layer.windows == (Window(20, 10, 3, 2, 2, 1),)
    assert len(parse_descriptor("ic2id5oc2kd3").windows) == 3


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("in_channels", "In Channels").replace("pad", "PADDING"),
        "\ufeff" + CLEAN,
        "Layers of a network, 2026\n\n" + CLEAN.replace("\nb", "\n,,,,,,,\n\nb"),
        CLEAN.replace(",12,", ',"12.0",'),
        CLEAN.replace(",12,", ",1.2E+01,"),
        CLEAN + "Total,11,16,18,4,3,1,3\n",
    ],
)
@pytest.mark.filterwarnings("ignore:.*row of totals")
def test_a_table_as_it_is_really_saved(variant, tmp_path):
    def layers(text):
        (tmp_path / "t.csv").write_bytes(text.encode())
        return tilestep.apply(tmp_path / "t.csv").layers

    assert layers(variant) == layers(CLEAN)
    assert [(x.name, x.problem, x.count) for x in layers(CLEAN)] == [
        ("a", "conv 3x3 3->8 at 12x12 stride 2", 2),
        ("b", "conv 1x1 8->8 at 6x6", 1),
    ]


def test_a_layer_keeps_its_name_whatever_it_holds(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN.replace("\na,", '\n"слой ""1"") \\ e\u0301",'))
    result = tilestep.apply(tmp_path / "t.csv", weights="argument")
    assert (result.layers[0].name, result.layers[0].count) == ('слой "1") \\ é', 2)
    assert list(result.compile().functions) == [result.layers[0].name, "b"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("in_channels,height\n1,2\n", "t.csv: the header lacks the columns out_channels, kernel"),
        (CLEAN.replace(",12,", ',"1,024",'), "t.csv:2: height is '1,024'"),
        (CLEAN.replace(",12,", ",1,024,"), "t.csv:2: it has 9 cells"),
        (CLEAN.replace(",6,1,", ",6,9,"), "t.csv:3: the kernel is larger"),
        (CLEAN.replace(",12,", ",9999999,"), "t.csv:2: a tensor would have more than"),
        (CLEAN.splitlines()[0], "no layers"),
    ],
)
def test_a_bad_table_is_refused_with_line_and_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_table(text, "t.csv")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["#1", "# 12", "#2a", "#"])
def test_a_numbered_name_is_no_comment(name):
    text = CLEAN.replace("\na,", f"\n#1 is the stem, at stride 2\n{name},")
    assert [(x.name, x.count) for x in parse_table(text, "t.csv")] == [(name, 2), ("b", 1)]


def test_no_row_of_sizes_vanishes_in_silence():
    with pytest.warns(UserWarning, match="t.csv:2: ignoring the row '#a'"):
        assert [x.name for x in parse_table(CLEAN.replace("\na,", "\n#a,"), "t.csv")] == ["b"]
    with pytest.raises(InputError, match="csv:3: in_channels is '#REF!'"):
        parse_table("in_channels,out_channels,height,kernel\n3,8,9,1\n#REF!,8,9,1\n", "t.csv")


def test_the_limit_of_a_table_counts_its_layers_alone():
    text = "A title\n" + "\n" * 60 + CLEAN + "# more\n" + "c,1,1,1,1\n" * (MOST_TABLE_LAYERS - 2)
    assert len(parse_table(text, "t.csv")) == MOST_TABLE_LAYERS
    with pytest.raises(InputError, match="limit of 10,000 layers"):
        parse_table(text + "d,1,1,1,1\n", "t.csv")


@pytest.mark.parametrize(
    ("ending", "name", "count"),
    [
        ('n"resnet:res2a*3"', "resnet:res2a", 3),
        ("_nconv*12", "conv", 12),
        ('n"conv"*2', "conv", 2),
        ("*4", "main", 4),
        ('n"3*3 conv"', "3*3 conv", 1),
    ],
)
def test_a_descriptor_keeps_its_count(ending, name, count):
    (layer,) = tilestep.apply(f"mb1ic8ih8oc8kh1{ending}").layers
    assert (layer.name, layer.count) == (name, count)
