import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import retina
from retina.evaluation.provenance import Provenance
from retina.evaluation.report.gallery import make_names_relative
from retina.evaluation.report.page import render_report
from tests.evaluation.helpers import build_detection, load_evaluation, write_inputs
from tests.helpers import build_coco, generate_ground_truth, generate_noisy_detections, write_noise_image

MARKUP_NAME = "</script><script>window.executed = 1</script>`=1+1"


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium_path is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path, args=["--disable-gpu", "--disable-quic"])


def open_report(browser, report_path):
    """Returns the page, and a list that collects its errors, console messages and network requests."""
    page = browser.new_page(offline=True)
    problems = []

    def record_request(request):
        if not request.url.startswith((report_path.as_uri(), "data:")):
            problems.append(request.url)

    page.on("pageerror", problems.append)
    page.on("console", problems.append)
    page.on("request", record_request)
    page.goto(report_path.as_uri())
    return page, problems


def test_report_filters_galleries_and_escapes_names(browser, tmp_path):
    coco = generate_ground_truth(10, 0)
    coco["categories"][1]["name"] = MARKUP_NAME
    coco["images"][0]["file_name"] = '"><img src=x>.jpg'
    for image in coco["images"]:
        write_noise_image(tmp_path / image["file_name"], (200, 400))
    detections = generate_noisy_detections(coco, 0, 0.01)
    result = retina.evaluate(**write_inputs(tmp_path, coco, detections), out=tmp_path / "out")
    class_metrics = result.metrics["per_class"][MARKUP_NAME]
    page, problems = open_report(browser, result.report)
    assert page.locator("#next li").count() > 0
    assert f"{class_metrics['AP']:.3f}" in page.locator("#classes tr", has_text=MARKUP_NAME).inner_text()

    page.select_option("#class", label=MARKUP_NAME)
    for threshold in (0.3, 0.45, 0.9):
        page.locator("#threshold").fill(str(threshold))
        reported = [entry for entry in detections if entry["category_id"] == 2 and entry["score"] >= threshold]
        false_positive_count = sum(entry["bbox"][1] >= 100 for entry in reported)
        false_negative_count = class_metrics["boxes"] - (len(reported) - false_positive_count)
        for gallery, count in (("false-positives", false_positive_count), ("false-negatives", false_negative_count)):
            more_button = page.locator(f"[data-gallery={gallery}]")
            if more_button.is_visible():
                more_button.click()
            assert page.locator(f"#{gallery} figure:visible").count() == count
            assert page.inner_text(f"#{gallery}-count") == (f"{count} of {count}" if count else "none")
    crop = page.locator("#false-negatives figure:visible img").first
    assert crop.evaluate("image => image.decode().then(() => image.naturalWidth)") == 176
    assert page.evaluate("window.executed") is None
    assert page.locator("img[src=x]").count() == 0
    assert not problems


def test_report_confusion_matrix_agrees_with_class_table(browser, tmp_path):
    """With more classes than the matrix shows. Each box also has a higher-scoring detection of another class."""
    boxes = [(1, index % 24 + 1, (25 * index, 0, 20, 20)) for index in range(72)]
    coco = build_coco(boxes, categories=[(number, f"class{number}") for number in range(1, 25)], shape=(30, 1800))
    detections = [build_detection(*box, 0.8) for box in boxes[:60]]
    detections += [build_detection(1, (category_id + 6) % 24 + 1, box, 0.9) for _, category_id, box in boxes]
    page, _ = open_report(browser, retina.evaluate(**write_inputs(tmp_path, coco, detections), out=tmp_path).report)
    read_rows = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    listed = {row[0]: row[-2:] for row in page.locator("#classes tbody tr").evaluate_all(read_rows)}
    rows = page.locator("#confusion tbody tr").evaluate_all(read_rows)
    matrix = np.array([[int(cell or 0) for cell in row[1:]] for row in rows])
    assert [row[0] for row in rows[20:]] == ["4 other classes", "background"]
    for index, row in enumerate(rows[:20]):
        precision, recall = matrix[index, index] / [matrix[:, index].sum(), matrix[index].sum()]
        assert listed[row[0]] == [f"{precision:.2f}", f"{recall:.2f}"]


def test_training_writes_report(trained):
    assert f"<b>AP {trained.metrics['AP']:.3f}" in trained.report.read_text()


def test_resume_writes_missing_report(tiny_run):
    report_path = retina.train(*tiny_run).report
    report_path.unlink()
    retina.train(*tiny_run, resume=True)
    assert "almost nothing is detected" in report_path.read_text()


def test_report_renders_without_detections_or_images(tmp_path):
    result = retina.evaluate(**write_inputs(tmp_path, generate_ground_truth(2, 0), []), out=tmp_path)
    assert result.report.read_text().count("not detected\n") == 8


def test_report_states_provenance(tmp_path):
    evaluation = load_evaluation(tmp_path, generate_ground_truth(2, 0), [])
    provenance = Provenance("run/best.safetensors", "export", "val", leaks=("2 images are <near-duplicates>.",))
    page = render_report(evaluation, provenance)
    assert "run/best.safetensors <span>on export, val split" in page
    assert "2 images are &lt;near-duplicates&gt;." in page


def test_outputs_hold_no_absolute_path(tmp_path):
    coco = generate_ground_truth(2, 0)
    for image in coco["images"]:
        image["file_name"] = str(write_noise_image(tmp_path / "private" / image["file_name"], (200, 400)))
    retina.evaluate(**write_inputs(tmp_path / "data", coco, []), out=tmp_path / "out")
    report = (tmp_path / "out/report.html").read_text()
    assert 'title="0.jpg"' in report
    for text in (report, (tmp_path / "out/metrics.json").read_text()):
        assert tmp_path.name not in text
        assert "private" not in text


@pytest.mark.parametrize(
    ("file_names", "expected"),
    [
        (["day1/a.jpg", "b.jpg"], ["day1/a.jpg", "b.jpg"]),
        (["/home/user/day1/a.jpg", "/home/user/day2/a.jpg"], ["day1/a.jpg", "day2/a.jpg"]),
        ([r"C:\Users\user\a.jpg"], ["a.jpg"]),
        (["../../home/user/a.jpg"], ["a.jpg"]),
        (["/home/user/images/a.jpg", "D:/b.jpg"], ["images/a.jpg", "b.jpg"]),
    ],
)
def test_make_names_relative(file_names, expected):
    assert make_names_relative(file_names) == expected
