//! A test of hyper-connections, against their formulas.

use ndarray::{Array2, Axis, s};
use text_generation_kernels::{HyperConnectionGates, Precision};

use crate::{assert_close, engines, random, seeded};

#[test]
fn hc_pre_and_hc_post_follow_their_formulas() {
    let mut rng = seeded("streams");
    // Three residual streams take 15 logits: 3 for pre, 3 for post and 9 for the mixing matrix.
    let (num_tokens, hidden_size) = (25, 530);
    let (streams, y) = (random(&mut rng, (num_tokens, 3, hidden_size)), random(&mut rng, (num_tokens, hidden_size)));
    let (logits, scale, base) = (random(&mut rng, (num_tokens, 15)), random(&mut rng, 15), random(&mut rng, 15));
    let (mut expected_x, mut expected_streams) = (y.clone(), streams.clone());
    for (token, token_streams) in streams.outer_iter().enumerate() {
        let g = &logits.row(token) / (token_streams.pow2().mean().unwrap() + 0.2).sqrt() * &scale + &base;
        let sigmoids = 1.0 / (1.0 + (-&g).exp());
        let mut matrix = g.slice(s![6..]).exp().into_shape_with_order((3, 3)).unwrap();
        matrix = &matrix / &matrix.sum_axis(Axis(1)).insert_axis(Axis(1)) + 0.01;
        for axis in [0, 1, 0].map(Axis) {
            matrix = &matrix / (matrix.sum_axis(axis).insert_axis(axis) + 0.01);
        }
        expected_x.row_mut(token).assign(&(&sigmoids.slice(s![..3]) + 0.01).dot(&token_streams));
        let added = 2.0 * &sigmoids.slice(s![3..6]).insert_axis(Axis(1)) * y.row(token);
        expected_streams.index_axis_mut(Axis(0), token).assign(&(added + matrix.t().dot(&token_streams)));
    }

    let (scale, base) = (scale.as_slice().unwrap(), base.as_slice().unwrap());
    let gates = HyperConnectionGates { scale, base, norm_eps: 0.2, eps: 0.01, iterations: 2 };
    for (isa, engine) in engines(Precision::Exact) {
        let mut streams = streams.clone();
        let mut x = y.clone();
        let mut mixing = Array2::zeros((num_tokens, 12));
        engine.hc_pre(streams.view(), logits.view(), &gates, x.view_mut(), mixing.view_mut());
        assert_close(x.view(), expected_x.view(), 1e-5, isa);
        engine.hc_post(streams.view_mut(), y.view(), mixing.view());
        assert_close(streams.view(), expected_streams.view(), 1e-5, isa);
    }
}
