//! Jobs over many keys, cut up so that threads can share even a lone one.

use std::ops::Range;
use std::sync::Mutex;

use crate::Engine;

pub struct Job<I, O> {
    pub input: I,
    /// At least one.
    pub pieces: Vec<Range<usize>>,
    pub out: O,
}

/// Cuts at the multiples of `size`, so that a window's tiles line up with the cache's blocks.
pub fn cut(positions: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let Range { start, end } = positions;
    (start - start % size..end).step_by(size).map(move |at| at.max(start)..end.min(at + size))
}

impl Engine {
    /// Runs every piece. The thread that ends a job's last one finishes the job, with the results in
    /// order, so that few results are held at once.
    pub(crate) fn run_pieces<I: Sync, O: Send, R: Send>(
        &self,
        jobs: Vec<Job<I, O>>,
        run: impl Fn(&I, Range<usize>) -> R + Sync,
        finish: impl Fn(&I, &mut O, Vec<R>) + Sync,
    ) {
        let with_results = |Job { input, pieces, out }: Job<I, O>| {
            let results: Vec<Option<R>> = pieces.iter().map(|_| None).collect();
            Job { input, pieces, out: Mutex::new((out, results)) }
        };
        let jobs: Vec<_> = jobs.into_iter().map(with_results).collect();
        let tasks = jobs.iter().flat_map(|job| (0..job.pieces.len()).map(move |index| (job, index)));
        self.pool.for_each(tasks, |(job, index)| {
            let result = run(&job.input, job.pieces[index].clone());
            let (out, results) = &mut *job.out.lock().unwrap();
            results[index] = Some(result);
            if results.iter().all(Option::is_some) {
                finish(&job.input, out, results.drain(..).flatten().collect());
            }
        });
    }
}
