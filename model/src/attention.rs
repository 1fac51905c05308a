//! Attention within one sequence, whose queries are its last `T` of `K` tokens.

use std::borrow::Borrow;
use std::ops::AddAssign;

use arc_kernels::{Attended, AttentionGradient, Heads, Kernels, Memory, Queries};
use tch::{Device, Kind, Tensor, with_grad};

use crate::pointwise::{leaf, pull_back};
use crate::runtime::Runtime;
use crate::slices::{filled, numbers, numbers_mut, unfilled};

/// On a CPU without our kernels, plain products are quicker than libtorch's fused kernel. Their backward pass keeps
/// the scores, which grow with the square of the length, so longer sequences are fused anyway.
pub(crate) const MOST_KEYS_UNFUSED: i64 = 1024;
const QUERY_BLOCK: i64 = 128;

/// Keys and values after the rotary embedding, each `[K, G, D]`.
pub(crate) struct KeysValues {
    pub(crate) keys: Tensor,
    pub(crate) values: Tensor,
}

impl KeysValues {
    pub(crate) fn map(&self, f: impl Fn(&Tensor) -> Tensor) -> Self {
        Self { keys: f(&self.keys), values: f(&self.values) }
    }
}

impl AddAssign<&Self> for KeysValues {
    fn add_assign(&mut self, other: &Self) {
        self.keys += &other.keys;
        self.values += &other.values;
    }
}

/// What the gradient of [`packed`] needs, for each sequence.
#[derive(Default)]
pub(crate) struct Recording(Vec<Recorded>);

struct Recorded {
    /// The queries, and the keys and values with the prefix's before them.
    inputs: [Tensor; 3],
    output: Tensor,
    /// A kernel's log-sums. Without them, the inputs are leaves of the output's graph.
    kernel: Option<(Kernels, Vec<f32>)>,
}

/// Causal attention over a pack of sequences that each continue `prefix`, if there is one.
/// Takes queries `[T, H, D]` and gives the same shape.
pub(crate) fn packed(
    runtime: Runtime,
    queries: &Tensor,
    own: &KeysValues,
    lengths: &[i64],
    prefix: Option<&KeysValues>,
    mut recording: Option<&mut Recording>,
) -> Tensor {
    let kernels = runtime.kernels_for(queries.size()[2]);
    let [queries, keys, values] =
        [queries, &own.keys, &own.values].map(|all| all.split_with_sizes(lengths, 0));
    let mut outputs = Vec::new();
    for ((queries, keys), values) in queries.into_iter().zip(keys).zip(values) {
        let inputs = match prefix {
            None => [queries, keys, values],
            Some(prefix) => {
                [queries, joined(&[&prefix.keys, &keys]), joined(&[&prefix.values, &values])]
            }
        };
        let recorded = match kernels {
            Some(kernels) => with_kernels(kernels, inputs),
            None => {
                let inputs = if recording.is_some() { inputs.map(|x| leaf(&x)) } else { inputs };
                let output = with_grad(|| causal(&inputs[0], &inputs[1], &inputs[2]));
                Recorded { inputs, output, kernel: None }
            }
        };
        outputs.push(recorded.output.detach());
        if let Some(recording) = &mut recording {
            recording.0.push(recorded);
        }
    }
    joined(&outputs)
}

impl Recording {
    /// The gradients of the queries and of the pack's own keys and values. Those of the prefix's
    /// are added to `prefix`.
    pub(crate) fn gradient(
        self,
        upstream: &Tensor,
        mut prefix: Option<&mut KeysValues>,
    ) -> (Tensor, KeysValues) {
        let lengths: Vec<i64> = self.0.iter().map(|each| each.output.size()[0]).collect();
        let mut all: [Vec<Tensor>; 3] = Default::default();
        for (recorded, upstream) in self.0.into_iter().zip(upstream.split_with_sizes(lengths, 0)) {
            let [queries, keys, values] = recorded.gradient(&upstream);
            let (own, whole) = (queries.size()[0], KeysValues { keys, values });
            let earlier = whole.keys.size()[0] - own;
            if let Some(prefix) = &mut prefix {
                **prefix += &whole.map(|x| x.narrow(0, 0, earlier));
            }
            let KeysValues { keys, values } = whole.map(|x| x.narrow(0, earlier, own));
            all.iter_mut().zip([queries, keys, values]).for_each(|(all, one)| all.push(one));
        }
        let [queries, keys, values] = all.map(|parts| joined(&parts));
        (queries, KeysValues { keys, values })
    }
}

impl Recorded {
    fn gradient(self, upstream: &Tensor) -> [Tensor; 3] {
        let Some((kernels, log_sums)) = &self.kernel else {
            let gradients = pull_back(&self.output, upstream, &self.inputs);
            return [0, 1, 2].map(|input| gradients[input].shallow_clone());
        };
        let [queries, keys, values] = self.inputs.each_ref().map(numbers);
        let attended = Attended { queries, keys, values, out: numbers(&self.output), log_sums };
        let mut gradients = self.inputs.each_ref().map(|input| unfilled(&input.size()));
        let [queries, keys, values] = gradients.each_mut().map(numbers_mut);
        let shape = shape_of(&self.inputs[0], &self.inputs[1]);
        kernels.attention_gradient(
            shape,
            attended,
            numbers(upstream),
            AttentionGradient { queries, keys, values },
        );
        gradients
    }
}

fn with_kernels(kernels: Kernels, inputs: [Tensor; 3]) -> Recorded {
    let (shape, [queries, keys, values]) = (shape_of(&inputs[0], &inputs[1]), &inputs);
    let mut memory = Memory::new(shape.groups, shape.size);
    memory.extend(numbers(keys), numbers(values));
    let sequence = [Queries { tokens: queries.size()[0] as usize, memory: &memory }];
    let mut log_sums = vec![0.0; queries.numel() / shape.size];
    let output = filled(&queries.size(), |out| {
        kernels.attend(shape, &sequence, numbers(queries), out, &mut log_sums);
    });
    Recorded { inputs, output, kernel: Some((kernels, log_sums)) }
}

pub(crate) fn shape_of(queries: &Tensor, keys: &Tensor) -> Heads {
    let [heads, groups, size] =
        [queries.size()[1], keys.size()[1], keys.size()[2]].map(|n| n as usize);
    Heads { heads, groups, size }
}

/// End to end. A single one is not copied.
fn joined(parts: &[impl Borrow<Tensor>]) -> Tensor {
    match parts {
        [single] => single.borrow().contiguous(),
        _ => Tensor::cat(parts, 0),
    }
}

fn causal(queries: &Tensor, keys: &Tensor, values: &Tensor) -> Tensor {
    if queries.device() == Device::Cpu && keys.size()[0] <= MOST_KEYS_UNFUSED {
        in_blocks(queries, keys, values)
    } else {
        fused(queries, keys, values)
    }
}

fn fused(queries: &Tensor, keys: &Tensor, values: &Tensor) -> Tensor {
    let (query_shape, key_shape) = (queries.size(), keys.size());
    let earlier = key_shape[0] - query_shape[0];
    // `is_causal` aligns the first query with the first key, and CUDA's flash kernel takes no
    // mask. So the earlier keys get queries of zero, whose results are cut off.
    let queries = queries.constant_pad_nd([0, 0, 0, 0, earlier, 0]);
    // Not `enable_gqa`: in fp32 on CUDA it falls back to a kernel that is quadratic in memory.
    let [keys, values] = [keys, values]
        .map(|x| x.repeat_interleave_self_int(query_shape[1] / key_shape[1], 1, query_shape[1]));
    let [q, k, v] = [queries, keys, values].map(|x| x.transpose(0, 1).unsqueeze(0));
    Tensor::scaled_dot_product_attention(&q, &k, &v, None::<Tensor>, 0.0, true, None, false)
        .squeeze_dim(0)
        .transpose(0, 1)
        .narrow(0, earlier, query_shape[0])
}

fn in_blocks(queries: &Tensor, keys: &Tensor, values: &Tensor) -> Tensor {
    let (query_shape, key_shape) = (queries.size(), keys.size());
    let (groups, size) = (key_shape[1], key_shape[2]);
    let [keys, values] = [keys, values].map(|x| x.transpose(0, 1)); // [G, K, D]
    let mut seen = key_shape[0] - query_shape[0];
    let mut blocks = Vec::new();
    for block in (queries * (size as f64).powf(-0.5)).split(QUERY_BLOCK, 0) {
        let count = block.size()[0];
        seen += count;
        // The heads that share keys become more rows of one product: [G, H/G * count, D].
        let block = block.transpose(0, 1).reshape([groups, -1, size]);
        let scores = block.bmm(&keys.narrow(1, 0, seen).transpose(1, 2)).view([-1, count, seen])
            + future_mask(count, seen, (queries.kind(), Device::Cpu));
        let weights = scores.softmax(-1, None).view([groups, -1, seen]);
        blocks
            .push(weights.bmm(&values.narrow(1, 0, seen)).view([-1, count, size]).transpose(0, 1));
    }
    Tensor::cat(&blocks, 0)
}

/// `[queries, keys]`: minus infinity where a key comes after its query, and zero elsewhere.
pub(crate) fn future_mask(queries: i64, keys: i64, options: (Kind, Device)) -> Tensor {
    Tensor::full([queries, keys], f64::NEG_INFINITY, options).triu(keys - queries + 1)
}
