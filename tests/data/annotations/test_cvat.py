import pytest

from retina import InputError
from retina.data.annotations.discovery import read_dataset, read_splits
from tests.data.annotations.export_writers import write_images
from tests.helpers import write_file


def write_annotations(directory, content):
    return write_file(directory / "annotations.xml", f"<annotations>{content}</annotations>")


def format_task(task_id, subset, frame_count, width, start=0, step=1):
    return (
        f"<task><id>{task_id}</id><size>{frame_count}</size><subset>{subset}</subset><start_frame>{start}</start_frame>"
        f"<frame_filter>step={step}</frame_filter>"
        f"<original_size><width>{width}</width><height>48</height></original_size></task>"
    )


def format_track(frame, task_id=1):
    corners = 'xtl="1" ytl="1" xbr="9" ybr="9"'
    boxes = f'<box frame="{frame}" outside="0" {corners}/><box frame="{frame + 1}" outside="1" {corners}/>'
    return f'<track label="van" task_id="{task_id}">{boxes}</track>'


def test_shapes_become_enclosing_boxes(tmp_path):
    shapes = '<polygon label="a" points="1,2;9,4;5,8"/><points label="a" points="1,1"/>'
    shapes += '<box label="a" xtl="10" ytl="15" xbr="30" ybr="25" rotation="90"/>'
    shapes += '<ellipse label="a" cx="20" cy="20" rx="8" ry="2" rotation="90"/>'
    dataset = read_dataset(write_annotations(tmp_path, f'<image name="a.jpg">{shapes}</image>'))
    assert dataset.get_boxes_xyxy().round(6).tolist() == [[1, 2, 9, 8], [15, 10, 25, 30], [18, 12, 22, 28]]
    assert [problem.kind for problem in dataset.problems] == ["unsupported_shape"]


def test_element_without_opening_bracket_is_refused(tmp_path):
    box = 'box label="cat" xtl="1" ytl="1" xbr="9" ybr="9"/>'
    content = f'<annotations><image name="a.jpg" width="64" height="48"><{box}{box}</image></annotations>'
    with pytest.raises(InputError, match="no opening '<'"):
        read_dataset(write_file(tmp_path / "a.xml", content))


def test_project_images_come_from_their_subset_directory(tmp_path):
    subsets = {"train": "Train", "val": "Validation", "": "camera"}
    box = '<box label="van" xtl="1" ytl="1" xbr="9" ybr="9"/>'
    write_annotations(
        tmp_path, "".join(f'<image name="f_0" subset="{name}">{box}</image>' for name in subsets.values())
    )
    expected = {split: [str(*write_images(tmp_path, f"images/{name}/f_0.PNG"))] for split, name in subsets.items()}
    assert {split: dataset.paths.tolist() for split, dataset in read_splits(tmp_path).items()} == expected


def test_video_frames_without_shapes_are_background(tmp_path):
    write_annotations(tmp_path, f"<meta>{format_task(1, '', 3, 64, start=10, step=5)}</meta>{format_track(15)}")
    names = [f"frame_{frame:06}.PNG" for frame in (10, 15, 20)]
    dataset = read_dataset(tmp_path)
    assert (dataset.file_names.tolist(), dataset.count_boxes_by_image().tolist()) == (names, [0, 1, 0])
    write_images(tmp_path / "images", *names[:2])  # the last frame was deleted in CVAT
    assert read_dataset(tmp_path).paths.tolist() == [str(tmp_path / "images" / name) for name in names[:2]]


def test_project_of_videos_keeps_subsets_and_frame_sizes(tmp_path):
    tasks = format_task(1, "Train", 2, 64) + format_task(2, "Train", 2, 80) + format_task(3, "Validation", 2, 96)
    meta = f"<meta><project><tasks>{tasks}</tasks></project></meta>"
    write_annotations(tmp_path, meta + format_track(0, 1) + format_track(2, 2) + format_track(0, 3))
    train_paths = write_images(tmp_path / "images/Train", *(f"frame_{frame:06}.PNG" for frame in range(4)))
    val_paths = write_images(tmp_path / "images/Validation", "frame_000000.PNG", "frame_000001.PNG")
    train, val = read_splits(tmp_path).values()
    assert [*train.paths, *val.paths] == list(map(str, train_paths + val_paths))
    assert [*train.image_sizes[:, 1], *val.image_sizes[:, 1]] == [64, 64, 80, 80, 96, 96]
    assert [*train.count_boxes_by_image(), *val.count_boxes_by_image()] == [1, 0, 1, 0, 1, 0]
    with pytest.raises(InputError, match="two tasks have frame_000000"):
        read_splits(write_annotations(tmp_path, meta + format_track(0, 1) + format_track(0, 2)))
