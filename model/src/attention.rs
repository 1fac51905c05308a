//! Attention within one sequence, whose queries are its last `T` of `K` tokens.

use tch::{Device, Kind, Tensor};

/// On a CPU, plain products are quicker than libtorch's fused kernel. Their backward pass keeps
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

/// Causal attention over a pack of sequences that each continue `prefix`, if there is one.
/// Takes queries `[T, H, D]` and gives the same shape.
pub(crate) fn packed(
    queries: &Tensor,
    own: &KeysValues,
    lengths: &[i64],
    prefix: Option<&KeysValues>,
) -> Tensor {
    let [queries, keys, values] =
        [queries, &own.keys, &own.values].map(|all| all.split_with_sizes(lengths, 0));
    let one = |i: usize| match prefix {
        None => causal(&queries[i], &keys[i], &values[i]),
        Some(prefix) => causal(
            &queries[i],
            &Tensor::cat(&[&prefix.keys, &keys[i]], 0),
            &Tensor::cat(&[&prefix.values, &values[i]], 0),
        ),
    };
    Tensor::cat(&(0..lengths.len()).map(one).collect::<Vec<_>>(), 0)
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
