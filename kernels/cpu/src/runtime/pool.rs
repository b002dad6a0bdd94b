//! A thread pool for parallel loops that last microseconds.
//!
//! A decoding step is hundreds of such loops, so workers spin between them, and sleep once the
//! server is idle. Other processes share the cores, so any thread may take any task and a loop never
//! waits for a worker that has not begun one. General-purpose pools sleep too soon for this.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, ptr};

/// How long an idle worker spins before it sleeps. This is longer than the gap between two steps.
const SPIN_TIMEOUT: Duration = Duration::from_millis(2);

thread_local!(static WORKS_ALONE: Cell<bool> = const { Cell::new(false) });

/// Makes the calling thread run its loops without any pool's workers, from now on. That suits a thread which is one of
/// many that load weights, and which must not take the workers from a running step.
pub fn work_alone() {
    WORKS_ALONE.set(true);
}

/// The body of a parallel loop. Its argument is the index of the thread that runs it.
type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// The tasks assigned to one thread that nobody has taken yet. The alignment prevents false sharing.
#[repr(align(128))]
struct TaskRange {
    next: AtomicUsize,
    end: usize,
}

/// The state that the calling thread shares with the workers.
#[derive(Default)]
struct Shared {
    /// Points at a [`Job`] while its loop runs, and is null otherwise.
    job: AtomicPtr<Job<'static>>,
    /// The number of jobs posted so far. Workers watch it for a change.
    num_posted: AtomicUsize,
    /// The number of workers that may be reading `job`.
    num_active: AtomicUsize,
    stopping: AtomicBool,
}

/// A pool of spinning threads that steal tasks from each other.
pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl ThreadPool {
    /// Spawns `num_threads` - 1 workers, because the calling thread runs tasks too.
    pub fn new(num_threads: usize) -> Self {
        let shared = Arc::<Shared>::default();
        let spawn = |index| {
            let shared = Arc::clone(&shared);
            let builder = thread::Builder::new().name(format!("kernels-{index}"));
            builder.spawn(move || worker_loop(&shared, index)).expect("cannot start a kernel thread")
        };
        let workers = (1..num_threads).map(spawn).collect();
        Self { shared, workers }
    }

    pub fn num_threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Runs every task, and returns when all are done. A panic in a task is resumed in the caller.
    ///
    /// Each thread starts on its own contiguous range of tasks, so that it reads memory in order where neighbouring
    /// tasks do. It then steals from the other ranges.
    pub fn for_each<T: Send>(&self, tasks: impl IntoIterator<Item = T>, run: impl Fn(T) + Sync) {
        if WORKS_ALONE.get() {
            return tasks.into_iter().for_each(run);
        }
        let tasks: Vec<_> = tasks.into_iter().map(|task| Mutex::new(Some(task))).collect();
        let first_task = |thread: usize| (tasks.len() * thread).div_ceil(self.num_threads());
        let ranges: Vec<_> =
            (0..self.num_threads()).map(|i| TaskRange { next: first_task(i).into(), end: first_task(i + 1) }).collect();
        let failure = Mutex::new(None);
        let drain = |thread: usize| {
            for TaskRange { next, end } in ranges[thread..].iter().chain(&ranges[..thread]) {
                while let Ok(index) = next.fetch_update(Relaxed, Relaxed, |index| (index < *end).then_some(index + 1)) {
                    let task = tasks[index].lock().unwrap().take().expect("each index is drawn once");
                    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| run(task))) {
                        *failure.lock().unwrap() = Some(panic);
                    }
                }
            }
        };
        if tasks.len() > 1 {
            self.broadcast(&drain)
        } else {
            drain(0)
        }
        if let Some(panic) = failure.into_inner().unwrap() {
            std::panic::resume_unwind(panic);
        }
    }

    /// Runs `job`, which must not panic, on this thread and on each worker that wakes in time.
    fn broadcast(&self, job: Job) {
        let pointer = ptr::from_ref(&job).cast_mut().cast();
        if self.shared.job.compare_exchange(ptr::null_mut(), pointer, SeqCst, SeqCst).is_err() {
            return job(0); // Another caller has the workers.
        }
        self.shared.num_posted.fetch_add(1, SeqCst);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        job(0);
        self.shared.job.store(ptr::null_mut(), SeqCst);
        while !spin_until(|| self.shared.num_active.load(SeqCst) == 0) {}
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            worker.join().expect("jobs do not panic");
        }
    }
}

fn worker_loop(shared: &Shared, thread: usize) {
    let mut num_seen = 0;
    let mut last_job = Instant::now();
    while !shared.stopping.load(SeqCst) {
        if !spin_until(|| shared.num_posted.load(SeqCst) != num_seen) {
            if last_job.elapsed() > SPIN_TIMEOUT {
                thread::park();
            }
            continue;
        }
        num_seen = shared.num_posted.load(SeqCst);
        shared.num_active.fetch_add(1, SeqCst);
        // SAFETY: `broadcast` clears the pointer, then waits for `num_active` to be zero before it lets
        // the job go. We raised `num_active` before reading, so a job that we see is still alive.
        if let Some(job) = unsafe { shared.job.load(SeqCst).as_ref() } {
            job(thread);
        }
        shared.num_active.fetch_sub(1, SeqCst);
        last_job = Instant::now();
    }
}

/// Spins for a few microseconds, and returns true once `done` does. Otherwise yields the core and returns false.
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
        let pool = ThreadPool::new(3);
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
        let pool = ThreadPool::new(2);
        assert!(catch_unwind(AssertUnwindSafe(|| pool.for_each(0..8, |task| assert_ne!(task, 5)))).is_err());
        let mut values = [1, 2, 3];
        pool.for_each(&mut values, |value| *value *= 2);
        assert_eq!(values, [2, 4, 6]);
    }
}
