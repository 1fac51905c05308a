"""arc_utils against examples worked out by hand, scipy, and real ARC tasks."""

import json

import numpy as np
import pytest
from arc_train import arc_utils as u
from scipy import ndimage

GRID = [[1, 2, 3], [4, 5, 6]]
RING = [[0, 0, 0, 0], [3, 3, 3, 0], [3, 0, 3, 0], [3, 3, 3, 0]]


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (u.rotate, [GRID], [[4, 1], [5, 2], [6, 3]]),
        (u.flip_lr, [GRID], [[3, 2, 1], [6, 5, 4]]),
        (u.flip_ud, [GRID], [[4, 5, 6], [1, 2, 3]]),
        (u.transpose, [GRID, True], [[6, 3], [5, 2], [4, 1]]),
        (u.upscale, [[[1, 2]], 2], [[1, 1, 2, 2], [1, 1, 2, 2]]),
        (u.downscale, [[[1, 1, 2, 2], [1, 1, 2, 2]], 2], [[1, 2]]),
        (u.bounding_box, [RING], (1, 0, 4, 3)),
        (u.trim, [[[0, 0, 0], [0, 7, 0]]], [[7]]),
        (u.paste, [GRID, [[9, 9], [0, 9]], (-1, 1), 0], [[1, 2, 9], [4, 5, 6]]),
        (u.shift, [GRID, 1, -1], [[0, 0, 0], [2, 3, 0]]),
        (u.colour_counts, [RING], {0: 8, 3: 8}),
        (u.background_colour, [[[1, 2, 2]]], 2),
        (u.recolour, [GRID, {1: 2, 2: 1}], [[2, 1, 3], [4, 5, 6]]),
        (u.colour_map, [[[1, 2, 1]], [[5, 6, 5]]], {1: 5, 2: 6}),
        (u.colour_map, [[[1, 2, 1]], [[5, 6, 7]]], None),
        (u.differences, [GRID, [[1, 2, 3], [4, 0, 6]]], [(1, 1, 5, 0)]),
        (u.flood_fill, [[[0, 1], [1, 0]], (0, 0), 7], [[7, 1], [1, 0]]),
        (u.flood_fill, [[[0, 1], [1, 0]], (0, 0), 7, True], [[7, 1], [1, 7]]),
        (u.symmetries, [[[1, 2], [2, 1]]], ["rotate_180", "transpose", "anti_transpose"]),
        (u.matching_views, [GRID, [[4, 1], [5, 2], [6, 3]]], ["rotate_90"]),
        (u.mirror_axis, [[[7, 1, 2, 2, 1]]], 2.5),
        (u.mirror_axis, [[[1], [2], [9]], False, 9], 1),
        (u.mirror_axis, [GRID], None),
        (u.period, [[[1, 2, 1, 2, 1], [1, 2, 1, 2, 1]]], (1, 2)),
        (u.period, [[[1, 2, 0, 2, 3]], 0], (1, 5)),
        (u.tile, [[[1, 2]], 2, 3], [[1, 2, 1], [1, 2, 1]]),
        (u.find_patch, [RING, [[3, 9, 3]], 9], [(1, 0), (2, 0), (3, 0)]),
        (u.find_patch, [[[1]], GRID], []),
        (u.split_panels, [[[1, 5, 2], [5, 5, 5], [3, 5, 4]], 5], [[[[1]], [[2]]], [[[3]], [[4]]]]),
        (u.ray, [RING, (0, 0), (0, 1)], [(0, 1), (0, 2), (0, 3)]),
        (u.ray, [RING, (2, 0), (0, 1)], [(2, 1)]),
        (u.ray, [RING, (3, 0), (-1, 1), None], [(2, 1), (1, 2), (0, 3)]),
        (u.line, [(2, 0), (0, 2)], [(2, 0), (1, 1), (0, 2)]),
        (u.paint, [GRID, [(0, 1)], 0], [[1, 0, 3], [4, 5, 6]]),
        (u.fall, [[[1, 0, 2, 0]], (0, 1)], [[0, 0, 1, 2]]),
        (u.fall, [[[0, 1, 0, 2]], (0, -1)], [[1, 2, 0, 0]]),
        (u.fall, [[[0], [1], [2]], (-1, 0)], [[1], [2], [0]]),
    ],
)
def test_a_function_gives_the_expected_result_and_does_not_change_its_argument(
    function, arguments, expected
):
    given = np.array(arguments[0])

    np.testing.assert_equal(function(*arguments), expected)
    np.testing.assert_equal(function(given, *arguments[1:]), expected)
    np.testing.assert_equal(given, arguments[0])


def test_a_call_without_a_valid_result_raises_value_error():
    calls = [
        lambda: u.downscale(GRID, 2),
        lambda: u.trim([[0]]),
        lambda: u.line((0, 0), (1, 2)),
        lambda: u.as_grid([1]),
        lambda: u.ray(GRID, (0, 0), (0, 0)),
    ]
    for call in calls:
        with pytest.raises(ValueError):
            call()


def test_objects_and_enclosed_cells_match_scipy():
    random = np.random.default_rng(0)

    for grid in random.choice([0, 0, 1, 2], (50, 9, 11)):
        for diagonal in (False, True):
            labels, count = ndimage.label(grid, np.ones((3, 3)) if diagonal else None)
            found = u.find_objects(grid, diagonal=diagonal, multicolour=True)
            assert len(found) == count
            for label, found_object in enumerate(found, 1):
                assert found_object.cells == list(zip(*np.nonzero(labels == label), strict=True))
                np.testing.assert_equal(found_object.patch, u.trim(grid * (labels == label)))
        assert len(u.find_objects(grid)) == sum(ndimage.label(grid == c)[1] for c in (1, 2))
        np.testing.assert_equal(u.fill_enclosed(grid, 5) != 0, ndimage.binary_fill_holes(grid))

    corner, twin, turned = u.find_objects([[1, 1, 0, 2, 2, 0, 3], [1, 0, 0, 2, 0, 3, 3]])
    assert u.same_shape(corner, twin)
    assert not u.same_shape(corner, turned)
    assert u.same_shape(corner, turned, turned=True)


@pytest.mark.parametrize(
    ("task", "solve"),
    [
        ("00d62c1b", lambda g: u.fill_enclosed(g, 4)),
        ("1e0a9b12", u.fall),
        ("0dfd9992", lambda g: u.recover_by_period(g, 0)),
        ("b8825c91", lambda g: u.recover_by_symmetry(g, 4)),
        ("dc0a314f", lambda g: u.hidden_part(g, u.recover_by_symmetry(g, 3), 3)),
        ("ff805c23", lambda g: u.hidden_part(g, u.recover_by_symmetry(g, 1), 1)),
    ],
)
def test_a_real_task_is_solved(shared, task, solve):
    (path,) = (shared / "arc-agi-1").rglob(f"{task}.json")
    pairs = json.loads(path.read_text())

    for pair in pairs["train"] + pairs["test"]:
        assert solve(pair["input"]).tolist() == pair["output"]


def test_an_off_centre_symmetry_restores_the_cells_that_have_a_mirror_image():
    half = np.random.default_rng(0).integers(1, 9, (6, 5))
    whole = np.hstack([half, half[:, ::-1]])[:, :8]
    # Colour 9 hides cells. Cell (0, 0) stays hidden, as its mirror image is outside the grid.
    hidden = u.paste(u.paste(whole, [[9, 9]], (2, 5)), [[9]], (0, 0))

    np.testing.assert_equal(u.recover_by_symmetry(hidden, 9), u.paste(whole, [[9]], (0, 0)))


def test_every_function_can_be_looked_up_within_the_tools_output_limit():
    overview = u.lookup_util()
    topics = [line.split(":")[0] for line in overview.splitlines()]

    assert all(len(u.lookup_util(topic)) < 4000 for topic in ["", *topics])
    assert len(topics) == 7
    for name in set(u.__all__) - {"lookup_util"}:
        assert name in overview
        assert u.lookup_util(name).startswith(f"{name}(")

    assert "recolour(" in u.lookup_util("Colors")
    assert u.lookup_util("zzz") == overview
