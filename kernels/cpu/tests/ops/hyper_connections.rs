use ndarray::{Array2, Axis, s};
use text_generation_kernels::{Precision, StreamGates};

use crate::{assert_close, engines, random, seeded};

#[test]
fn streams_are_read_and_written() {
    let (mut rng, tokens, hidden) = (seeded("streams"), 25, 530);
    let (streams, y) = (random(&mut rng, (tokens, 3, hidden)), random(&mut rng, (tokens, hidden)));
    let (logits, scale, base) = (random(&mut rng, (tokens, 15)), random(&mut rng, 15), random(&mut rng, 15));
    let (mut read, mut written) = (y.clone(), streams.clone());
    for (token, own) in streams.outer_iter().enumerate() {
        let g = &logits.row(token) / (own.pow2().mean().unwrap() + 0.2).sqrt() * &scale + &base;
        let sigmoids = 1.0 / (1.0 + (-&g).exp());
        let mut matrix = g.slice(s![6..]).exp().into_shape_with_order((3, 3)).unwrap();
        matrix = &matrix / &matrix.sum_axis(Axis(1)).insert_axis(Axis(1)) + 0.01;
        for axis in [0, 1, 0].map(Axis) {
            matrix = &matrix / (matrix.sum_axis(axis).insert_axis(axis) + 0.01);
        }
        read.row_mut(token).assign(&(&sigmoids.slice(s![..3]) + 0.01).dot(&own));
        let added = 2.0 * &sigmoids.slice(s![3..6]).insert_axis(Axis(1)) * y.row(token);
        written.index_axis_mut(Axis(0), token).assign(&(added + matrix.t().dot(&own)));
    }

    let (scale, base) = (scale.as_slice().unwrap(), base.as_slice().unwrap());
    let gates = StreamGates { scale, base, norm_eps: 0.2, eps: 0.01, iterations: 2 };
    for (isa, engine) in engines(Precision::Exact) {
        let (mut streams, mut x, mut mixing) = (streams.clone(), y.clone(), Array2::zeros((tokens, 12)));
        engine.read_streams(streams.view(), logits.view(), &gates, x.view_mut(), mixing.view_mut());
        assert_close(x.view(), read.view(), 1e-5, isa);
        engine.write_streams(streams.view_mut(), y.view(), mixing.view());
        assert_close(streams.view(), written.view(), 1e-5, isa);
    }
}
