"""For seeded levels of each family: the claimed shortest solution's length, whether it wins in the
engine, and the length that a search of our own finds. It runs in the games' interpreter."""

import json
import sys
import types

from arcengine import ActionInput, GameAction

sys.modules["games"] = types.ModuleType("games")
sys.modules["games"].__path__ = [sys.argv[1]]

from games.generated import FAMILIES, GeneratedGame  # noqa: E402


def take(game, move):
    if isinstance(move, int):
        return game.perform_action(ActionInput(id=GameAction.from_id(move)), raw=True)
    size = 64 // game.camera.width
    y, x = (64 % game.camera.width // 2 + size * each for each in move)
    return game.perform_action(ActionInput(id=GameAction.ACTION6, data={"x": x, "y": y}), raw=True)


def fewest_moves(level):
    """Widens the set of states by every move, until one is won."""
    moves = level.cells if level.actions == [6] else level.actions
    seen, edge, count = {None}, {level.start}, 0
    while edge and not any(map(level.is_won, edge)):
        seen |= edge
        edge, count = (
            {level.step(state, move) for state in edge for move in moves} - seen,
            count + 1,
        )
    return count


found = {}
for family in FAMILIES:
    found[family] = []
    for seed in range(2 if family in ("toggles", "colours") else 8):
        game = GeneratedGame(family, str(seed), 4 + seed // 2, [1, 2, 3])
        take(game, 0)
        for number, (level, solution) in enumerate(zip(game.rules, game.solutions, strict=True)):
            completed = [take(game, move).levels_completed for move in solution]
            wins = completed == [number] * (len(solution) - 1) + [number + 1]
            found[family].append([len(solution), wins, fewest_moves(level)])
print(json.dumps(found))
