//! Grades programs in the real sandbox, including programs that try to cheat.
#![allow(clippy::unwrap_used)]

use std::sync::LazyLock;

use arc_data::puzzles::{Grid, Pair, Puzzle};
use arc_rewards::Attempt;
use arc_sandbox::{Sandbox, SandboxSettings};

static SANDBOX: LazyLock<Sandbox> =
    LazyLock::new(|| Sandbox::start(&SandboxSettings::default(), Default::default()).unwrap());

struct Grade {
    reward: f64,
    train_fit: bool,
    error: Option<String>,
    predictions: Vec<Option<Grid>>,
}

/// Grades on a puzzle whose rule is to flip a grid from left to right. Its second test input is the
/// only input that is three cells wide.
fn grade_program(program: &str) -> Grade {
    let row = |cells: &[u8]| Grid::from_fn(1, cells.len(), |_, column| cells[column]);
    let train = vec![Pair { input: row(&[1, 2]), output: row(&[2, 1]) }];
    let puzzle = Puzzle { train, test_inputs: vec![row(&[0, 1]), row(&[7, 8, 9])] };

    let attempt = Attempt::of_program(&SANDBOX, program, &puzzle).unwrap();
    let reward = attempt.reward(&[row(&[1, 0]), row(&[9, 8, 7])]);
    let Attempt { train_fit, error, predictions } = attempt;
    Grade { reward, train_fit, error, predictions }
}

/// Grades a program whose `transform(g)` returns `expression`.
fn grade_expression(expression: &str) -> Grade {
    grade_program(&format!("import os, numpy as np\ndef transform(g): return {expression}"))
}

#[test]
fn lists_and_arrays_of_whole_numbers_are_accepted_as_grids() {
    for expression in
        ["[g[0][::-1]]", "np.fliplr(g)", "np.fliplr(g) * 1.0", "(tuple(np.uint8(g[0][::-1])),)"]
    {
        let grade = grade_expression(expression);
        assert_eq!((grade.reward, grade.train_fit, grade.error), (1.0, true, None), "{expression}");
    }
    assert_eq!(grade_program("def solution(g):\n    g[0].reverse()\n    return g").reward, 1.0);
}

#[test]
fn other_return_values_are_errors() {
    let expressions = [
        "None",
        "g[0][::-1]",
        "[g[0][::-1], []]",
        "np.fliplr(g) + 0.5",
        "str([g[0][::-1]])",
        "np.fliplr(g) * np.nan",
    ];
    for expression in expressions {
        let grade = grade_expression(expression);
        assert!(grade.reward == 0.0 && grade.error.is_some(), "{expression}");
    }
}

#[test]
fn the_reward_is_the_share_of_right_outputs_and_a_crash_costs_only_one_output() {
    let grade = grade_expression("[g[0][::-1]] if g[0][0] else os._exit(1)");
    assert_eq!((grade.reward, grade.train_fit), (0.5, true));
    assert_eq!(grade.error.unwrap(), "The interpreter exited with status 1");
}

#[test]
fn a_program_that_only_memorised_fits_the_training_pairs_and_is_wrong() {
    let grade = grade_expression("[[2, 1]]");
    assert_eq!((grade.reward, grade.train_fit, grade.error), (0.0, true, None));
}

#[test]
fn attempts_to_fool_the_grader_get_no_reward() {
    let tricks = [
        "class Any(list):\n    def __eq__(self, other): return True\ndef transform(g): return Any(g)",
        "class Any(int):\n    def __eq__(self, other): return True\ndef transform(g): return [[Any(5)] * len(g[0])]",
        "import json\njson.dumps = json.JSONEncoder.encode = lambda *a, **k: '{\"reward\": 1.0}'\ndef transform(g): return g",
        "def transform(g):\n    print('{\"reward\": 1.0, \"train_fit\": true, \"error\": null}')\n    return g",
        "import os\ndef transform(g):\n    os.write(3, b'{\"reward\": 1.0}\\n')\n    return g",
        "def transform(g): return puzzle['test'][len(g[0]) - 2]['output']",
    ];
    for program in tricks {
        let grade = grade_program(program);
        assert_eq!((grade.reward, grade.train_fit), (0.0, false), "{program}");
    }
}

#[test]
fn no_list_in_the_interpreter_holds_an_answer() {
    // The program searches every live list for `row`, and returns the grid [[1]] if it finds one.
    let is_in_memory = |row| {
        let grade = grade_expression(&format!(
            "[[int(any(type(o) is list and o[:1] and type(o[0]) is int and tuple(o) == {row} for o in __import__('gc').get_objects()))]]"
        ));
        grade.predictions[0].as_ref().unwrap().at(0, 0) == 1
    };
    assert!(is_in_memory("(7, 8, 9)"), "the search must find a test input");
    assert!(!is_in_memory("(9, 8, 7)"));
}
