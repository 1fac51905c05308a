"""Functions for grids that code in the sandbox can import. `lookup_util()` lists them."""

from .colours import background_colour, colour_counts, colour_map, differences, recolour
from .lookup import lookup_util
from .objects import Object, fill_enclosed, find_objects, flood_fill, same_shape
from .patterns import find_patch, period, split_panels, tile
from .rays import fall, line, paint, ray
from .recovery import hidden_part, recover_by_period, recover_by_symmetry
from .symmetry import matching_views, mirror_axis, symmetries, views
from .transforms import (
    as_grid,
    bounding_box,
    crop,
    downscale,
    flip_lr,
    flip_ud,
    paste,
    rotate,
    shift,
    transpose,
    trim,
    upscale,
)

__all__ = [
    "Object",
    "as_grid",
    "background_colour",
    "bounding_box",
    "colour_counts",
    "colour_map",
    "crop",
    "differences",
    "downscale",
    "fall",
    "fill_enclosed",
    "find_objects",
    "find_patch",
    "flip_lr",
    "flip_ud",
    "flood_fill",
    "hidden_part",
    "line",
    "lookup_util",
    "matching_views",
    "mirror_axis",
    "paint",
    "paste",
    "period",
    "ray",
    "recolour",
    "recover_by_period",
    "recover_by_symmetry",
    "rotate",
    "same_shape",
    "shift",
    "split_panels",
    "symmetries",
    "tile",
    "transpose",
    "trim",
    "upscale",
    "views",
]
