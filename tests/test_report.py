"""`tilestep report`."""

from html.parser import HTMLParser
from itertools import combinations

from matplotlib.text import Text
from support import cli

from tilestep.plugin.reports.pages import plots

NAME = "</p><script>alert(1)</script> $x^$ & é"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.links = [], "", []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_whole_self_contained_and_keeps_names_as_text(tmp_path):
    table = tmp_path / "layers.csv"
    table.write_text(
        f"name,in_channels,out_channels,height,kernel\n{NAME},16,32,12,3\nb,8,16,6,1\n"
    )
    assert cli("tune", table, "--trials", 8).returncode == 0
    done = cli("report", table, "-o", tmp_path / "report.html")
    assert done.returncode == 0, done.stderr
    page = Page((tmp_path / "report.html").read_text())
    assert NAME in page.text
    assert "script" not in page.tags
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == 2 + 2 * 3
    for words in (
        "Time by layer",
        "Roofline",
        "Convergence",
        "Predicted",
        "rolled back",
        "sums +=",
        "llvm-mca",
    ):
        assert words in page.text
    assert cli("report", "-o", tmp_path / "all.html").returncode == 0
    assert Page((tmp_path / "all.html").read_text()).tags.count("h2") == 2


def test_without_records_it_says_so_and_writes_nothing(tmp_path):
    done = cli("report", "-o", tmp_path / "report.html")
    assert (done.returncode, "tune first" in done.stderr) == (2, True)
    assert not (tmp_path / "report.html").exists()


def test_the_labels_of_crowded_points_do_not_overlap():
    with plots.canvas("crowded") as axes:
        points = {n: (30 + n % 3 / 10, 99 + n % 2 / 10) for n in range(1, 41)}
        axes.set(xlim=(0, 64), ylim=(0, 105))
        labels = plots.label_apart(axes, points)
        axes.figure.draw_without_rendering()
        boxes = [Text.get_window_extent(label) for label in labels]
    assert len(boxes) == 40
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
