"""Checks the generated games' shortest solutions against the engine and an independent search.

    shortest_solutions.py GAMES_PACKAGE_FOLDER

For seeded levels of each family, the script prints the length of the claimed shortest solution,
whether that solution wins in the engine, and the length that a breadth-first search finds. It runs
in the games' interpreter.
"""

import json
import sys
import types

from arcengine import ActionInput, GameAction

# Make the folder importable as `games`, without the arc_train package around it.
sys.modules["games"] = types.ModuleType("games")
sys.modules["games"].__path__ = [sys.argv[1]]

from games.generated import FAMILIES, GeneratedGame  # noqa: E402

RESET = 0
CLICK = 6
SCREEN_PIXELS = 64


def take_move(game, move):
    """A move is an action's id, or the (row, column) of a cell to click."""
    if isinstance(move, int):
        return game.perform_action(ActionInput(id=GameAction.from_id(move)), raw=True)

    # The engine scales the board up to the screen, and centres it.
    cell_pixels = SCREEN_PIXELS // game.camera.width
    margin = SCREEN_PIXELS % game.camera.width // 2
    row, column = move
    position = {"x": margin + cell_pixels * column, "y": margin + cell_pixels * row}
    return game.perform_action(ActionInput(id=GameAction.ACTION6, data=position), raw=True)


def fewest_moves(level):
    """Breadth-first search from the level's start to a winning state."""
    moves = level.cells if level.actions == [CLICK] else level.actions
    # `level.step` can return None, which is not a state to search from.
    seen = {None}
    frontier = {level.start}
    depth = 0
    while frontier and not any(map(level.is_won, frontier)):
        seen |= frontier
        frontier = {level.step(state, move) for state in frontier for move in moves} - seen
        depth += 1
    return depth


def check_levels(game):
    take_move(game, RESET)
    results = []
    for number, (level, solution) in enumerate(zip(game.rules, game.solutions, strict=True)):
        completed = [take_move(game, move).levels_completed for move in solution]
        wins_on_last_move = completed == [number] * (len(solution) - 1) + [number + 1]
        results.append([len(solution), wins_on_last_move, fewest_moves(level)])
    return results


def main():
    results = {}
    for family in FAMILIES:
        results[family] = []
        seed_count = 2 if family in ("toggles", "colours") else 8
        for seed in range(seed_count):
            game = GeneratedGame(family, str(seed), 4 + seed // 2, [1, 2, 3])
            results[family] += check_levels(game)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
