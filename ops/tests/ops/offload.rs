//! Copies to the host and back.

use arc_ops::Offloader;
use tch::{Device, Kind, Tensor};

#[test]
fn a_tensor_of_several_pieces_comes_back_from_the_host_as_it_was() {
    // These 72 MB are more than one pinned piece.
    let numbers = Tensor::arange(3 * 3_000_001, (Kind::Int64, Device::cuda_if_available()));
    let mut tensor = numbers.view([3, -1]).copy();
    let mut offloader = Offloader::new(&tensor);

    let on_host = offloader.to_host(&tensor);
    offloader.wait();
    let _ = tensor.zero_();
    let restored = offloader.to_device(&on_host);
    offloader.wait();

    assert!(restored.equal(&numbers.view([3, -1])));
}
