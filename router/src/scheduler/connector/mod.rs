//! The scheduler's half of a KV connector, which keeps copies of blocks outside the KV cache.
//!
//! This half knows which blocks can be loaded, and lists each step's transfers. The other half is in each shard, and
//! moves the bytes. `scheduler::transfers` has the scheduler's calls.

mod disk;

pub use self::disk::DiskConnector;
use super::request::SequenceId;
use crate::protocol::{ConnectorReport, KeyedBlock, KvTransfers};

/// A load that has ended on every rank.
pub struct FinishedLoad {
    pub sequence_id: SequenceId,
    /// The number of its leading blocks that every rank filled.
    pub num_loaded: usize,
}

/// The interface of the scheduler's half. Like the scheduler, it does no I/O and reads no clock.
pub trait KvConnector: Send {
    /// True if the block can be loaded, as far as the reports so far tell.
    fn contains(&self, key: &[u8]) -> bool;

    /// Keeps a copy of a block, and counts it as used. `is_new` is false for a block from a prefix hit.
    fn store(&mut self, sequence_id: SequenceId, block: KeyedBlock, is_new: bool);

    /// Forgets a block whose contents may be wrong.
    fn discard(&mut self, key: &[u8]);

    /// Starts to fill blocks for a sequence that the next step admits.
    fn start_load(&mut self, sequence_id: SequenceId, blocks: Vec<KeyedBlock>);

    /// Forgets the load of a sequence that is being released. Its blocks may be reused from the next step on.
    fn cancel_load(&mut self, sequence_id: SequenceId);

    /// Takes the transfers for the step that is being planned, or returns `None` if there are none.
    fn take_transfers(&mut self) -> Option<KvTransfers>;

    /// Applies one rank's report, and returns the loads that it finishes.
    fn update(&mut self, report: ConnectorReport) -> Vec<FinishedLoad>;
}
