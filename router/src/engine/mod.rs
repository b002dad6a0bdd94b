//! The engine: the step loop that joins the scheduler to the shards.

mod step_loop;
mod telemetry;

pub use self::step_loop::{Queue, step_loop};
