"""Draws AP against latency from the presets' table in docs/accuracy.md: `python -m scripts.studies.preset_chart`."""

from itertools import dropwhile, takewhile
from pathlib import Path

from matplotlib.figure import Figure

_DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
_TABLE_HEADER_START = "| Preset | Input size | Steps | AP | Latency |"
_PUBLISHED_YOLO_AP_RANGE = (0.46, 0.47)


def read_preset_table(markdown: str) -> list[dict[str, str]]:
    """Returns the cells of each row by their column names."""
    lines = dropwhile(lambda line: not line.startswith(_TABLE_HEADER_START), markdown.splitlines())
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in takewhile(bool, lines))
    return [dict(zip(header, cells, strict=True)) for cells in rows]


def parse_number(cell: str) -> float:
    """Returns the number before a unit or a standard deviation."""
    return float(cell.split()[0].replace(",", ""))


def plot_presets(rows: list[dict[str, str]]) -> Figure:
    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    label = "COCO-pretrained YOLOs, fully trained: others' published AP"
    axes.axhspan(*_PUBLISHED_YOLO_AP_RANGE, color="0.8", label=label)
    latency_by_peer = {row["Peer"]: parse_number(row["Its latency"]) for row in rows if row["Peer"]}
    for peer, latency in latency_by_peer.items():
        axes.axvline(latency, color="0.5", linestyle=":")
        axes.annotate(peer, (latency, 0.21), (-11, 0), textcoords="offset points", rotation=90)

    points = [(parse_number(row["Latency"]), parse_number(row["AP"])) for row in rows]
    axes.plot(*zip(*points, strict=True), "o", label="retina")
    for row, point in zip(rows, points, strict=True):
        text = f"{row['Preset']}\n{row['Input size']}\n{row['Steps']} steps"
        axes.annotate(text, point, (6, -3), textcoords="offset points", va="top", fontsize=9)

    axes.set(xscale="log", xlim=(16, 3000), ylim=(0.2, 0.55))
    axes.set(xlabel="latency on two CPU cores (ms)", ylabel="AP on Aquarium")
    axes.set_xticks([20, 50, 100, 200, 500, 1000, 2000])
    axes.minorticks_off()
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(loc="upper left", framealpha=1)
    return figure


def main() -> None:
    rows = read_preset_table((_DOCS_DIRECTORY / "accuracy.md").read_text("utf-8"))
    plot_presets(rows).savefig(_DOCS_DIRECTORY / "images/presets.png", dpi=100)


if __name__ == "__main__":
    main()
