//! A convolutional network that predicts, from the board around an action, whether the action will
//! change anything. It has 2,800 weights and takes microseconds, which a call into libtorch would not.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::games::{Action, Frame, SIDE};

/// The side of the window, and of the 3x3 convolution's output.
const WINDOW: usize = 7;
const MAP: usize = WINDOW - 2;
/// The sixteen colours, and what lies off the board.
const COLOURS: usize = 17;
const CHANNELS: usize = 8;
const ACTIONS: usize = 8;
/// The weights: filters `[3 * 3, COLOURS, CHANNELS]`, then heads `[ACTIONS, HEAD]` that end in a bias.
const FILTERS: usize = 9 * COLOURS * CHANNELS;
const HEAD: usize = MAP * MAP * CHANNELS + 1;
const LEARNING_RATE: f32 = 0.02;
/// Earlier examples that are trained again with each new one.
const REPLAYS: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Input {
    window: [u8; WINDOW * WINDOW],
    action: usize,
}

pub(crate) struct Predictor {
    weights: Vec<f32>,
    examples: Vec<(Input, f32)>,
    random: ChaCha8Rng,
}

impl Input {
    /// Samples every `stride`th pixel around one.
    pub(crate) fn new(frame: &Frame, centre: usize, stride: usize, action: Action) -> Self {
        let offset = |middle: usize, place: usize| {
            (middle + place * stride).checked_sub(WINDOW / 2 * stride).filter(|at| *at < SIDE)
        };
        let window = std::array::from_fn(|at| {
            let pixel = offset(centre % SIDE, at % WINDOW).zip(offset(centre / SIDE, at / WINDOW));
            pixel.map_or(16, |(x, y)| frame.at(x, y))
        });
        Self { window, action: action.id().into() }
    }

    /// Where the filters' rows start for the nine colours under a place of the map.
    fn rows(&self, place: usize) -> [usize; 9] {
        std::array::from_fn(|tap| {
            let colour = self.window[(place / MAP + tap / 3) * WINDOW + place % MAP + tap % 3];
            (tap * COLOURS + usize::from(colour)) * CHANNELS
        })
    }
}

impl Predictor {
    pub(crate) fn new(seed: u64) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut weights: Vec<f32> = (0..FILTERS).map(|_| random.random_range(-0.2..0.25)).collect();
        weights.resize(FILTERS + ACTIONS * HEAD, 0.0);
        Self { weights, examples: Vec::new(), random }
    }

    pub(crate) fn examples(&self) -> usize {
        self.examples.len()
    }

    pub(crate) fn predict(&self, input: &Input) -> f32 {
        self.forward(input).1
    }

    pub(crate) fn learn(&mut self, input: Input, target: f32) {
        self.examples.push((input, target));
        self.descend(&input, target);
        for _ in 0..REPLAYS {
            let (input, target) = self.examples[self.random.random_range(0..self.examples.len())];
            self.descend(&input, target);
        }
    }

    /// The activations after the ReLU, with a 1 for the bias, and the probability.
    fn forward(&self, input: &Input) -> ([f32; HEAD], f32) {
        let mut hidden = [0.0; HEAD];
        for (place, channels) in hidden.chunks_exact_mut(CHANNELS).enumerate() {
            for row in input.rows(place) {
                channels.iter_mut().zip(&self.weights[row..]).for_each(|(sum, w)| *sum += w);
            }
            channels.iter_mut().for_each(|sum| *sum = sum.max(0.0));
        }
        hidden[HEAD - 1] = 1.0;
        let head = &self.weights[FILTERS + input.action * HEAD..];
        let logit: f32 = hidden.iter().zip(head).map(|(value, weight)| value * weight).sum();
        (hidden, 1.0 / (1.0 + (-logit).exp()))
    }

    /// One step of SGD on the binary cross-entropy.
    fn descend(&mut self, input: &Input, target: f32) {
        let (hidden, probability) = self.forward(input);
        let step = LEARNING_RATE * (target - probability);
        let (filters, heads) = self.weights.split_at_mut(FILTERS);
        let head = &mut heads[input.action * HEAD..][..HEAD];
        for place in 0..MAP * MAP {
            let rows = input.rows(place);
            for channel in (0..CHANNELS).filter(|channel| hidden[place * CHANNELS + channel] > 0.0)
            {
                let change = step * head[place * CHANNELS + channel];
                rows.iter().for_each(|row| filters[row + channel] += change);
            }
        }
        head.iter_mut().zip(hidden).for_each(|(weight, value)| *weight += step * value);
    }
}

#[cfg(test)]
mod tests {
    use crate::games::{Action, Frame};
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::{Input, LEARNING_RATE, Predictor};

    /// A board of scattered walls, and whether a move from its middle is free.
    fn example(random: &mut ChaCha8Rng) -> (Input, f32) {
        let frame = Frame::from_fn(|_| 3 * u8::from(random.random_bool(0.4)));
        let (action, ahead) = [(Action::Left, 2079), (Action::Up, 2016)][random.random_range(0..2)];
        (Input::new(&frame, 2080, 1, action), f32::from(frame.pixels()[ahead] == 0))
    }

    #[test]
    fn it_learns_which_neighbour_blocks_each_key_on_boards_that_it_has_not_seen() {
        let (mut random, mut predictor) = (ChaCha8Rng::seed_from_u64(0), Predictor::new(0));
        for _ in 0..400 {
            let (input, target) = example(&mut random);
            predictor.learn(input, target);
        }
        let unseen = (0..200).map(|_| example(&mut random));
        let right = unseen.filter(|(input, target)| predictor.predict(input).round() == *target);
        assert!(right.count() >= 190);
    }

    #[test]
    fn a_step_follows_the_gradient_by_finite_differences() {
        let (mut random, mut predictor) = (ChaCha8Rng::seed_from_u64(1), Predictor::new(1));
        predictor.weights.iter_mut().for_each(|weight| *weight = random.random_range(-0.1..0.1));
        // Away from the ReLU's bend: even channels are always on, and odd ones off.
        let filters = predictor.weights[..super::FILTERS].iter_mut().enumerate();
        filters.for_each(|(at, weight)| *weight = (0.01 + weight.abs()) * [1.0, -1.0][at % 2]);
        let (input, before) = (example(&mut random).0, predictor.weights.clone());
        predictor.descend(&input, 1.0);
        let after = std::mem::replace(&mut predictor.weights, before.clone());
        for at in 0..before.len() {
            let [low, high] = [-0.005, 0.005].map(|nudge| {
                predictor.weights[at] = before[at] + nudge;
                predictor.predict(&input).ln()
            });
            predictor.weights[at] = before[at];
            assert!(((after[at] - before[at]) / LEARNING_RATE - (high - low) / 0.01).abs() < 2e-3);
        }
    }
}
