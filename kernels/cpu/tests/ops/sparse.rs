use fastrand::Rng;
use half::{bf16, f16};
use ndarray::{Array1, Array2, Array3, Array4, ArrayView1, ArrayView2, Axis, concatenate, s};
use text_generation_kernels::{Element, Engine, Isa, Pairing, Places, Pooling, Precision, Rows, RowsView};

use crate::{assert_close, engines, random, seeded};

const BLOCK_SIZE: usize = 16;
/// A spare row, first tokens, the ends of runs, and a context in several pieces, all of one sequence.
const ENDS: [i64; 6] = [0, 1, 4, 20, 47, 700];
const FIRSTS: [i64; 6] = [1; 6];

/// Random rows, and a cache that has them in shuffled blocks, with NaN everywhere else.
struct Paged<E> {
    values: Array2<f32>,
    cache: Array4<E>,
    blocks: Vec<i64>,
    stride: usize,
}

impl<E: Element + Into<f32>> Paged<E> {
    fn new(rng: &mut Rng, width: usize, stride: usize) -> Self {
        let values = random(rng, (700 / stride, width)).mapv(|x| E::narrow(x).into());
        let cache = Array4::from_elem((50, 1, BLOCK_SIZE.div_ceil(stride), width), E::narrow(f32::NAN));
        let mut paged = Self { values, cache, blocks: (0..50).collect(), stride };
        rng.shuffle(&mut paged.blocks);
        for (number, row) in paged.values.outer_iter().enumerate() {
            let (block, offset) = paged.locate(number);
            paged.cache.slice_mut(s![block, 0, offset, ..]).assign(&row.mapv(E::narrow));
        }
        paged
    }

    fn locate(&self, number: usize) -> (usize, usize) {
        let position = (number + 1) * self.stride - 1;
        (self.blocks[1 + position / BLOCK_SIZE] as usize, position % BLOCK_SIZE / self.stride)
    }

    /// As the tokens from `first` on see it.
    fn rows(&self, first: usize) -> RowsView<'_, E> {
        let places =
            Places { ends: &ENDS[first..], firsts: &FIRSTS[first..], blocks: &self.blocks, block_size: BLOCK_SIZE };
        Rows { cache: self.cache.view(), places, stride: self.stride, window: None, chosen: None }
    }

    fn seen(&self, token: usize) -> ArrayView2<'_, f32> {
        self.values.slice(s![..ENDS[token] as usize / self.stride, ..])
    }
}

fn numbers(chosen: ArrayView1<i32>) -> Vec<usize> {
    chosen.iter().filter_map(|&number| number.try_into().ok()).collect()
}

#[test]
fn the_best_rows_are_selected() {
    for (heads, width, stride) in [(64, 32, 1), (5, 20, 3)] {
        let mut rng = seeded((heads, width, stride));
        let keys = Paged::<bf16>::new(&mut rng, width, stride);
        let (queries, weights) = (random(&mut rng, (6, heads, width)), random(&mut rng, (6, heads)));
        let mut expected = Array2::from_elem((6, 10), -1);
        for (token, mut expected) in expected.outer_iter_mut().enumerate() {
            let products = keys.seen(token).dot(&queries.index_axis(Axis(0), token).t());
            let scores = products.mapv(|x| x.max(0.0)).dot(&weights.row(token));
            let mut best: Vec<_> = (0..scores.len()).collect();
            best.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap());
            best.truncate(10);
            best.sort();
            expected.iter_mut().zip(best).for_each(|(expected, number)| *expected = number as i32);
        }
        for (isa, engine) in engines(Precision::Exact) {
            let mut chosen = Array2::zeros((6, 10));
            engine.select_rows(queries.view(), weights.view(), keys.rows(0), chosen.view_mut());
            assert_eq!(chosen, expected, "{isa}");
        }
    }
}

#[test]
fn attention_over_a_window_and_chosen_rows() {
    let mut rng = seeded("window and entries");
    let (window, entries) = (Paged::<f16>::new(&mut rng, 40, 1), Paged::<f16>::new(&mut rng, 40, 4));
    let chosen =
        Array2::from_shape_fn((6, 9), |(token, i)| if 2 * i < entries.seen(token).nrows() { 2 * i as i32 } else { -1 });
    let sources =
        [Rows { window: Some(600), ..window.rows(0) }, Rows { chosen: Some(chosen.view()), ..entries.rows(0) }];
    for heads in [3, 40] {
        let mut rng = seeded(heads);
        let (queries, sinks) = (random(&mut rng, (6, heads, 40)), random(&mut rng, heads));
        let mut expected = Array3::zeros((6, heads, 27));
        for (token, mut expected) in expected.outer_iter_mut().enumerate() {
            let recent = window.seen(token).slice_move(s![(ENDS[token] as usize).saturating_sub(600).., ..]);
            let keys = concatenate![Axis(0), recent, entries.values.select(Axis(0), &numbers(chosen.row(token)))];
            let weights = (queries.index_axis(Axis(0), token).dot(&keys.t()) * 0.7).exp();
            let totals = weights.sum_axis(Axis(1)) + sinks.exp();
            expected.assign(&(weights.dot(&keys.slice(s![.., ..27])) / totals.insert_axis(Axis(1))));
        }
        for (isa, engine) in engines(Precision::Exact) {
            let mut out = Array3::from_elem(expected.dim(), f32::NAN);
            engine.sparse_attention(queries.view(), &sources, 0.7, sinks.as_slice(), out.view_mut());
            assert_close(out.view(), expected.view(), 1e-5, &format!("{isa}: {heads} heads"));
        }
    }
}

#[test]
fn neither_other_tokens_nor_threads_change_a_bit() {
    for heads in [24, 48] {
        let mut rng = seeded(heads);
        let keys = Paged::<bf16>::new(&mut rng, 32, 1);
        let (queries, weights) = (random(&mut rng, (6, heads, 32)), random(&mut rng, (6, heads)));
        let last_token = |engine: Engine, first: usize| {
            let (queries, weights) = (queries.slice(s![first.., .., ..]), weights.slice(s![first.., ..]));
            let (mut chosen, mut out) = (Array2::zeros((6 - first, 600)), Array3::zeros(queries.dim()));
            engine.select_rows(queries, weights, keys.rows(first), chosen.view_mut());
            let sources = [Rows { chosen: Some(chosen.view()), ..keys.rows(first) }];
            engine.sparse_attention(queries, &sources, 0.7, None, out.view_mut());
            out.slice_move(s![-1, .., ..])
        };
        for (isa, precision) in
            Isa::available().unwrap().into_iter().flat_map(|isa| [(isa, Precision::Exact), (isa, Precision::Rounded)])
        {
            let (together, alone) = (Engine::new(isa, 1, precision), Engine::new(isa, 7, precision));
            assert_eq!(last_token(together, 0), last_token(alone, 5), "{isa:?}, {precision:?}: {heads} heads");
        }
    }
}

#[test]
fn runs_are_pooled_into_entries() {
    for (run, runs) in [(4, 2), (20, 1)] {
        let mut rng = seeded((run, runs));
        let (projections, entries) =
            (Paged::<bf16>::new(&mut rng, 2 * runs * 20, 1), Paged::<f32>::new(&mut rng, 20, run));
        let (bias, gain) = (random(&mut rng, (run, runs * 20)), random(&mut rng, 20));
        // A quarter turn.
        let (cos, sin) = (Array2::zeros((6, 1)), Array2::ones((6, 1)));
        let mut expected = entries.cache.clone();
        for end in ENDS.map(|end| end as usize).into_iter().filter(|&end| end > 0 && end % run == 0) {
            let (mut sum, mut total) = (Array1::<f32>::zeros(20), Array1::<f32>::zeros(20));
            for position in end.saturating_sub(runs * run)..end {
                let (values, gates) = projections.values.row(position).split_at(Axis(0), runs * 20);
                let half = if position < end - run { s![..20] } else { s![-20..] };
                let weights = (&gates + &bias.row(position % run)).exp();
                sum += &(&weights * &values).slice(half);
                total += &weights.slice(half);
            }
            let mean = sum / total;
            let mut entry = &mean / (mean.dot(&mean) / 20.0 + 0.1).sqrt() * &gain;
            (entry[18], entry[19]) = (-entry[19], entry[18]);
            let (block, offset) = entries.locate(end / run - 1);
            expected.slice_mut(s![block, 0, offset, ..]).assign(&entry);
        }
        let (gain, pairing) = (gain.as_slice().unwrap(), Pairing::Adjacent);
        let pooling = Pooling { bias: bias.view(), gain, eps: 0.1, cos: cos.view(), sin: sin.view(), pairing };
        for (isa, engine) in engines(Precision::Exact) {
            let (mut cache, places) = (entries.cache.clone(), entries.rows(0).places);
            let rows = Rows { cache: cache.view_mut(), places, stride: run, window: None, chosen: None };
            engine.compress(projections.rows(0), &pooling, rows);
            let [actual, expected] = [&cache, &expected].map(|cache| cache.mapv(|x| if x.is_nan() { 1.0 } else { x }));
            assert_close(actual.view(), expected.view(), 1e-5, &format!("{isa}: runs of {run}"));
        }
    }
}
