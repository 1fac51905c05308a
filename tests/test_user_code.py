"""Importing the functions that a config names."""

import sys

import pytest
from arc_train import BadInput, user_code


def test_a_file_that_failed_to_load_is_run_again_once_it_is_fixed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    # The hyphen keeps the file from being imported as an ordinary module.
    file = tmp_path / "my-rewards.py"
    file.write_text("1 / 0")

    with pytest.raises(BadInput, match="ZeroDivisionError"):
        user_code.load("key", f"{file}:reward")

    file.write_text("def reward(): return 42")
    reward, _ = user_code.load("key", f"{file}:reward")
    assert reward() == 42
