//! A tiny convolutional network that predicts, from the pixels around an action, whether the action
//! will change the board. It is trained online, during play.
//!
//! The layers are a 3x3 convolution over one-hot colours, a ReLU, and a logistic output for each
//! type of action. The network has 2,800 weights and runs in microseconds, so it is written by
//! hand: a call into libtorch would cost more than the arithmetic.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::games::{Action, Frame, SIDE};

/// The side of the input window.
const WINDOW_SIDE: usize = 7;
/// The side of the convolution's output.
const MAP_SIDE: usize = WINDOW_SIDE - 2;
/// The number of positions in the 3x3 kernel.
const TAPS: usize = 9;
/// The extra colour that stands for a position outside the board.
pub(crate) const OFF_BOARD: u8 = 16;
const COLOURS: usize = OFF_BOARD as usize + 1;
const CHANNELS: usize = 8;
const ACTIONS: usize = 8;
const FILTER_WEIGHTS: usize = TAPS * COLOURS * CHANNELS;
/// The weights of one action's head: `[MAP_SIDE, MAP_SIDE, CHANNELS]`, and then a bias.
const HEAD_WEIGHTS: usize = MAP_SIDE * MAP_SIDE * CHANNELS + 1;
const LEARNING_RATE: f32 = 0.02;
/// How many examples are drawn from the replay buffer, and trained on again, after each new
/// example.
const REPLAYS: usize = 4;

/// The network's view of one action.
#[derive(Clone, Copy)]
pub(crate) struct Input {
    /// Colours, `[WINDOW_SIDE, WINDOW_SIDE]`.
    window: [u8; WINDOW_SIDE * WINDOW_SIDE],
    action_id: usize,
}

/// An action that has been tried, and whether it changed the board.
#[derive(Clone, Copy)]
pub(crate) struct Example {
    pub(crate) input: Input,
    pub(crate) has_effect: bool,
}

pub(crate) struct Predictor {
    /// The filters, `[TAPS, COLOURS, CHANNELS]`, followed by the heads, `[ACTIONS, HEAD_WEIGHTS]`.
    weights: Vec<f32>,
    replay_buffer: Vec<Example>,
    rng: ChaCha8Rng,
}

impl Input {
    /// Samples every `stride`th pixel around the pixel `centre`.
    pub(crate) fn new(frame: &Frame, centre: usize, stride: usize, action: Action) -> Self {
        let board_coordinate = |middle: usize, window_coordinate: usize| {
            let coordinate =
                (middle + window_coordinate * stride).checked_sub(WINDOW_SIDE / 2 * stride)?;
            (coordinate < SIDE).then_some(coordinate)
        };
        let window = std::array::from_fn(|index| {
            let x = board_coordinate(centre % SIDE, index % WINDOW_SIDE);
            let y = board_coordinate(centre / SIDE, index / WINDOW_SIDE);
            x.zip(y).map_or(OFF_BOARD, |(x, y)| frame.at(x, y))
        });
        Self { window, action_id: action.id().into() }
    }

    /// The input is one-hot, so each tap selects one row of `CHANNELS` filter weights. Returns the
    /// offsets of those rows for one position of the convolution's output.
    fn filter_rows(&self, position: usize) -> [usize; TAPS] {
        std::array::from_fn(|tap| {
            let y = position / MAP_SIDE + tap / 3;
            let x = position % MAP_SIDE + tap % 3;
            let colour = usize::from(self.window[y * WINDOW_SIDE + x]);
            (tap * COLOURS + colour) * CHANNELS
        })
    }
}

impl Predictor {
    /// The filters start out random, and the heads at zero.
    pub(crate) fn new(seed: u64) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut weights: Vec<f32> =
            (0..FILTER_WEIGHTS).map(|_| rng.random_range(-0.2..0.25)).collect();
        weights.resize(FILTER_WEIGHTS + ACTIONS * HEAD_WEIGHTS, 0.0);
        Self { weights, replay_buffer: Vec::new(), rng }
    }

    pub(crate) fn examples_seen(&self) -> usize {
        self.replay_buffer.len()
    }

    /// The probability that the action changes the board.
    pub(crate) fn predict(&self, input: &Input) -> f32 {
        let (_, probability) = self.forward(input);
        probability
    }

    pub(crate) fn learn(&mut self, example: Example) {
        self.replay_buffer.push(example);
        self.sgd_step(example);
        for _ in 0..REPLAYS {
            let index = self.rng.random_range(0..self.replay_buffer.len());
            self.sgd_step(self.replay_buffer[index]);
        }
    }

    /// Returns the hidden activations and the probability. The activations have the layout of a
    /// head's weights, with a constant 1 for the bias.
    fn forward(&self, input: &Input) -> ([f32; HEAD_WEIGHTS], f32) {
        let mut hidden = [0.0; HEAD_WEIGHTS];
        for (position, channels) in hidden.chunks_exact_mut(CHANNELS).enumerate() {
            for row in input.filter_rows(position) {
                for (activation, weight) in channels.iter_mut().zip(&self.weights[row..]) {
                    *activation += weight;
                }
            }
            for activation in channels {
                *activation = f32::max(*activation, 0.0);
            }
        }
        hidden[HEAD_WEIGHTS - 1] = 1.0;

        let head = &self.weights[FILTER_WEIGHTS + input.action_id * HEAD_WEIGHTS..];
        let logit: f32 =
            hidden.iter().zip(head).map(|(activation, weight)| activation * weight).sum();
        (hidden, 1.0 / (1.0 + (-logit).exp()))
    }

    /// Takes one step of SGD on the binary cross-entropy.
    fn sgd_step(&mut self, example: Example) {
        let input = &example.input;
        let (hidden, probability) = self.forward(input);
        let logit_step = LEARNING_RATE * (f32::from(example.has_effect) - probability);

        let (filters, heads) = self.weights.split_at_mut(FILTER_WEIGHTS);
        let head = &mut heads[input.action_id * HEAD_WEIGHTS..][..HEAD_WEIGHTS];

        // The filters come first, because their gradient uses the head's weights before the step.
        for position in 0..MAP_SIDE * MAP_SIDE {
            let rows = input.filter_rows(position);
            for channel in 0..CHANNELS {
                let unit = position * CHANNELS + channel;
                if hidden[unit] > 0.0 {
                    let change = logit_step * head[unit];
                    for row in rows {
                        filters[row + channel] += change;
                    }
                }
            }
        }
        for (weight, activation) in head.iter_mut().zip(hidden) {
            *weight += logit_step * activation;
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::{Example, FILTER_WEIGHTS, Input, LEARNING_RATE, Predictor};
    use crate::games::{Action, Frame};

    /// A move from the middle of a board of scattered walls. It has an effect unless a wall blocks
    /// it.
    fn random_example(rng: &mut ChaCha8Rng) -> Example {
        let middle = 64 * 32 + 32;
        let frame = Frame::from_fn(|_| 3 * u8::from(rng.random_bool(0.4)));
        let moves = [(Action::Left, middle - 1), (Action::Up, middle - 64)];
        let (action, pixel_ahead) = moves[rng.random_range(0..2)];
        Example {
            input: Input::new(&frame, middle, 1, action),
            has_effect: frame.pixels()[pixel_ahead] == 0,
        }
    }

    #[test]
    fn the_predictor_learns_which_neighbour_blocks_each_key_on_unseen_boards() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let mut predictor = Predictor::new(0);
        for _ in 0..400 {
            predictor.learn(random_example(&mut rng));
        }

        let correct = (0..200)
            .map(|_| random_example(&mut rng))
            .filter(|example| {
                predictor.predict(&example.input).round() == f32::from(example.has_effect)
            })
            .count();
        assert!(correct >= 190);
    }

    #[test]
    fn an_sgd_step_matches_the_gradient_from_finite_differences() {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let mut predictor = Predictor::new(1);
        for weight in &mut predictor.weights {
            *weight = rng.random_range(-0.1..0.1);
        }
        // Stay away from the ReLU's kink: even channels are always on, and odd channels always off.
        for (index, weight) in predictor.weights[..FILTER_WEIGHTS].iter_mut().enumerate() {
            *weight = (0.01 + weight.abs()) * [1.0, -1.0][index % 2];
        }
        let input = random_example(&mut rng).input;

        let before = predictor.weights.clone();
        predictor.sgd_step(Example { input, has_effect: true });
        let after = std::mem::replace(&mut predictor.weights, before.clone());

        for index in 0..before.len() {
            let mut log_probability_with = |nudge: f32| {
                predictor.weights[index] = before[index] + nudge;
                predictor.predict(&input).ln()
            };
            let low = log_probability_with(-0.005);
            let high = log_probability_with(0.005);
            predictor.weights[index] = before[index];

            let numerical_gradient = (high - low) / 0.01;
            let applied_gradient = (after[index] - before[index]) / LEARNING_RATE;
            assert!((applied_gradient - numerical_gradient).abs() < 2e-3);
        }
    }
}
