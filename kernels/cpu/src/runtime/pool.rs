//! Threads for loops that last microseconds.
//!
//! A decoding step is hundreds of such loops, so workers spin between them, and sleep once the
//! server is idle. Other processes share the cores, so any thread may take any task and a loop never
//! waits for a worker that has not begun one. General-purpose pools sleep too soon for this.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, ptr};

/// Longer than the gap between two steps.
const SPIN: Duration = Duration::from_millis(2);

/// Is given the number of the thread that runs it.
type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// The tasks of a thread's share that are not yet taken. Each is on a cache line of its own.
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: usize,
}

#[derive(Default)]
struct Shared {
    /// Points at a [`Job`] while its loop runs, and is null otherwise.
    job: AtomicPtr<Job<'static>>,
    /// Counts the jobs posted.
    posted: AtomicUsize,
    /// Workers that may be reading `job`.
    inside: AtomicUsize,
    stopping: AtomicBool,
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// The calling thread is one of the `threads`.
    pub fn new(threads: usize) -> Self {
        let shared = Arc::<Shared>::default();
        let spawn = |index| {
            let shared = Arc::clone(&shared);
            let builder = thread::Builder::new().name(format!("kernels-{index}"));
            builder.spawn(move || work(&shared, index)).expect("cannot start a kernel thread")
        };
        let workers = (1..threads).map(spawn).collect();
        Self { shared, workers }
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Runs every task, and returns when all are done. A thread starts on its own run of them, so
    /// that it reads memory in order where neighbouring tasks do, and then helps the others.
    pub fn for_each<T: Send>(&self, tasks: impl IntoIterator<Item = T>, run: impl Fn(T) + Sync) {
        let tasks: Vec<_> = tasks.into_iter().map(|task| Mutex::new(Some(task))).collect();
        let bound = |thread: usize| (tasks.len() * thread).div_ceil(self.threads());
        let shares: Vec<_> = (0..self.threads()).map(|i| Share { next: bound(i).into(), end: bound(i + 1) }).collect();
        let failure = Mutex::new(None);
        let drain = |thread: usize| {
            for Share { next, end } in shares[thread..].iter().chain(&shares[..thread]) {
                while let Ok(index) = next.fetch_update(Relaxed, Relaxed, |index| (index < *end).then_some(index + 1)) {
                    let task = tasks[index].lock().unwrap().take().expect("each index is drawn once");
                    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| run(task))) {
                        *failure.lock().unwrap() = Some(panic);
                    }
                }
            }
        };
        if tasks.len() > 1 {
            self.share(&drain)
        } else {
            drain(0)
        }
        if let Some(panic) = failure.into_inner().unwrap() {
            std::panic::resume_unwind(panic);
        }
    }

    /// Runs `job`, which must not panic, here and on each worker that turns up in time.
    fn share(&self, job: Job) {
        let pointer = ptr::from_ref(&job).cast_mut().cast();
        if self.shared.job.compare_exchange(ptr::null_mut(), pointer, SeqCst, SeqCst).is_err() {
            return job(0); // Another caller has the workers.
        }
        self.shared.posted.fetch_add(1, SeqCst);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        job(0);
        self.shared.job.store(ptr::null_mut(), SeqCst);
        while !spin_until(|| self.shared.inside.load(SeqCst) == 0) {}
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            worker.join().expect("jobs do not panic");
        }
    }
}

fn work(shared: &Shared, thread: usize) {
    let (mut seen, mut last_job) = (0, Instant::now());
    while !shared.stopping.load(SeqCst) {
        if !spin_until(|| shared.posted.load(SeqCst) != seen) {
            if last_job.elapsed() > SPIN {
                thread::park();
            }
            continue;
        }
        seen = shared.posted.load(SeqCst);
        shared.inside.fetch_add(1, SeqCst);
        // SAFETY: `share` clears the pointer, then waits for `inside` to be zero before it lets
        // the job go. We raised `inside` before reading, so a job that we see is still alive.
        if let Some(job) = unsafe { shared.job.load(SeqCst).as_ref() } {
            job(thread);
        }
        shared.inside.fetch_sub(1, SeqCst);
        last_job = Instant::now();
    }
}

/// Spins for a few microseconds. If that is not enough, offers the core to another thread.
fn spin_until(done: impl Fn() -> bool) -> bool {
    for _ in 0..256 {
        if done() {
            return true;
        }
        hint::spin_loop();
    }
    thread::yield_now();
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_even_with_two_callers() {
        let pool = Pool::new(3);
        let count = || {
            let mut runs = [0; 17];
            for _ in 0..2000 {
                pool.for_each(&mut runs, |runs| *runs += 1);
            }
            assert_eq!(runs, [2000; 17]);
        };
        thread::scope(|scope| {
            scope.spawn(count);
            count();
        });
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let pool = Pool::new(2);
        assert!(catch_unwind(AssertUnwindSafe(|| pool.for_each(0..8, |task| assert_ne!(task, 5)))).is_err());
        let mut values = [1, 2, 3];
        pool.for_each(&mut values, |value| *value *= 2);
        assert_eq!(values, [2, 4, 6]);
    }
}
