"""Augmented tasks, described scenes, and datasets mixed by weight."""

import re
from collections import Counter

import numpy as np
from coin_flip import set_up
from conftest import options
from records import assistant, read_lines, trace, user, write_lines
from scipy import ndimage

COLOUR_NAMES = [
    "black",
    "blue",
    "red",
    "green",
    "yellow",
    "grey",
    "magenta",
    "orange",
    "azure",
    "maroon",
]


def symmetries(grid):
    return [np.rot90(view, k) for view in (grid, np.fliplr(grid)) for k in range(4)]


def test_a_copy_is_one_symmetry_and_one_recolouring_of_all_its_grids(arc):
    random = np.random.default_rng(0)
    # No two pairs have the same size, so each can be found again.
    pairs = [
        {key: random.integers(0, 10, (5, n)).tolist() for key in ("input", "output")}
        for n in range(6, 11)
    ]
    write_lines(arc.folder / "t.jsonl", [{"id": "t", "train": pairs[:4], "test": pairs[4:]}])

    arc("puzzles", "augment", "t.jsonl", "--out", "a.jsonl")
    orders = set()
    recolourings = set()
    for number, copy in enumerate(read_lines(arc.folder / "a.jsonl")):
        colour_pairs = set()
        # A pair's size gives its index in the original task.
        order = [np.size(pair["input"]) // 5 - 6 for pair in copy["train"] + copy["test"]]
        for index, pair in zip(order, copy["train"] + copy["test"], strict=True):
            for key, grid in pair.items():
                before = symmetries(np.array(pairs[index][key]))[number]
                assert before.shape == np.shape(grid)
                colour_pairs |= set(zip(before.flat, np.ravel(grid), strict=True))

        assert len(colour_pairs) == len({new for _, new in colour_pairs}) == 10
        assert (0, 0) in colour_pairs
        assert copy["id"] == f"t+{number}"
        assert order[4] == 4

        orders.add(tuple(order))
        recolourings.add(frozenset(colour_pairs))

    assert len(orders) > 3
    assert len(recolourings) == 8

    arc("puzzles", "augment", "t.jsonl", "--out", "b.jsonl", "--keep-colours", "--keep-order")
    assert read_lines(arc.folder / "b.jsonl")[0]["train"] == pairs[:4]


def test_rl_gives_each_group_one_copy_and_grades_it_by_the_copys_answers(after_sft):
    arc = after_sft
    settings = options(rl={"augment": True, "steps": 1, "groups": 8, "refills": 0, "group_size": 6})

    arc("rl", *settings)
    episodes = read_lines(arc.folder / "run/rl/episodes/step-000001.jsonl")
    prompts = {(each["group"], each["messages"][0]["content"]) for each in episodes}

    assert len(prompts) == 8
    assert len({prompt for _, prompt in prompts}) > 6

    for episode in episodes:
        rows = episode["messages"][0]["content"].split("test0_inp ")[1].split("\n")[1:]
        # Turned by a right angle, the rule is a flip from top to bottom.
        answer = np.flip([[int(cell) for cell in row] for row in rows]).tolist()
        assert episode["reward"] == (episode["attempt"]["predictions"] == [answer])

    assert any(episode["reward"] for episode in episodes)


def shape_of(mask):
    """The name of the shape that a mask shows. The mask is cropped to the shape's bounding box."""
    height, width = mask.shape
    form = "square" if height == width else "rectangle"
    if mask.all():
        if height == 1 and width == 1:
            return "single cell"
        if height == 1:
            return "horizontal line"
        if width == 1:
            return "vertical line"
        return f"solid {form}"
    if ndimage.binary_fill_holes(mask).all():
        return f"hollow {form}"
    if mask.sum() == height == width:
        return "falling diagonal" if mask.diagonal().all() else "rising diagonal"

    # What remains is one full row that meets one full column.
    (row,) = np.flatnonzero(mask.all(1))
    (column,) = np.flatnonzero(mask.all(0))
    assert mask.sum() == height + width - 1
    if 2 * row == height - 1:
        return "plus"
    return f"L with its corner at the {'bottom' if row else 'top'} {'right' if column else 'left'}"


def describe_span(axis, span):
    """For example "row 3" or "rows 3 to 5"."""
    if span.stop == span.start + 1:
        return f"{axis} {span.start}"
    return f"{axis}s {span.start} to {span.stop - 1}"


def test_every_description_is_what_scipy_finds_in_the_grid(arc):
    arc("puzzles", "describe", "--count", 400, "--out", "scenes.jsonl")
    seen = Counter()
    for scene in read_lines(arc.folder / "scenes.jsonl"):
        question, description = (message["content"] for message in scene["messages"])
        grid = np.array([[int(cell) for cell in row] for row in question.split("\n")[3:]])
        background = np.bincount(grid.ravel()).argmax()
        labels, count = ndimage.label(grid != background, np.ones((3, 3)))
        boxes = sorted(
            enumerate(ndimage.find_objects(labels), 1), key=lambda each: [s.start for s in each[1]]
        )
        filled = [ndimage.binary_fill_holes(labels == label) for label, _ in boxes]
        objects = f"{count} object{'s' * (count > 1)}"
        expected = [
            f"The background is {COLOUR_NAMES[background]} ({background}). On it: {objects}."
        ]
        for number, (label, box) in enumerate(boxes, 1):
            (colour,) = set(grid[labels == label])
            shape = shape_of(labels[box] == label)
            row_span, column_span = box
            rows = describe_span("row", row_span)
            columns = describe_span("column", column_span)
            enclosing = [
                n for n, area in enumerate(filled, 1) if n != number and area[labels == label].all()
            ]
            inside = f", inside object {max(enclosing)}" if enclosing else ""
            location = f"in {rows} and {columns}{inside}"
            expected.append(f"{number}. {COLOUR_NAMES[colour]} ({colour}) {shape}, {location}.")
            seen[shape] += 1
            if enclosing:
                seen["inside"] += 1

        assert description.split("\n") == expected

    assert len(seen) == 15
    assert min(seen.values()) >= 10


def test_an_epoch_goes_through_each_dataset_as_often_as_its_weight_says(arc, tiny):
    set_up(arc.folder, tiny)
    write_lines(arc.folder / "a.jsonl", [trace(user(f"{n}"), assistant("7")) for n in range(8)])
    write_lines(arc.folder / "b.jsonl", [trace(user("Q"), assistant("7" * 50))])
    data = 'sft.data=[{source="a.jsonl", weight=0.5}, {source="b.jsonl", weight=3}]'

    text = arc("sft", "run.toml", "--set", data, "--set", "sft.epochs=2").stderr
    assert re.search(r"an epoch takes 4 \+ 3", text)

    short, long = (
        sum(arc.json("mask", name, "--model", tiny)[0]["trained"])
        for name in ("a.jsonl", "b.jsonl")
    )
    metrics = read_lines(arc.folder / "run/sft/metrics.jsonl")

    assert sum(line["trained_tokens"] for line in metrics) == 2 * (4 * short + 3 * long)

    refusal = arc.refusal("sft", "run.toml", "--set", data.replace("0.5", "0"))
    assert "`weight` must be above 0" in refusal
