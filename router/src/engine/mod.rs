//! The engine: the step loop that drives the scheduler and the shards, and the queue through which requests reach it.

mod queue;
mod step_loop;
mod telemetry;

pub use self::queue::RequestQueue;
pub use self::step_loop::step_loop;
