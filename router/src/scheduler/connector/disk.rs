//! The scheduler's half of the prefix cache on disk. Each rank keeps its own part of a block, so a hit needs them all.

use std::collections::{HashMap, HashSet};
use std::mem;

use super::{FinishedLoad, KvConnector};
use crate::protocol::{ConnectorReport, KeyedBlock, KvTransfers, Load, LoadResult, Store};
use crate::scheduler::request::SequenceId;

/// A load whose result some rank has yet to report.
struct PendingLoad {
    sequence_id: SequenceId,
    num_unreported_ranks: usize,
    /// The fewest blocks that any rank has filled.
    num_loaded: usize,
}

/// A mirror of the ranks' indexes, so that a look-up never waits for a shard or a disk.
#[derive(Default)]
pub struct DiskConnector {
    world_size: usize,
    /// For each key, the number of ranks that have it.
    num_ranks: HashMap<Vec<u8>, usize>,
    /// The transfers for the next step.
    transfers: KvTransfers,
    /// The keys of `transfers.stores`. Sequences that start together often list the same prefix.
    store_keys: HashSet<Vec<u8>>,
    pending_loads: HashMap<u64, PendingLoad>,
    next_load_id: u64,
}

impl DiskConnector {
    /// Takes the first report of each rank.
    pub fn new(first_reports: Vec<ConnectorReport>) -> Self {
        let mut connector = Self { world_size: first_reports.len(), ..Self::default() };
        for report in first_reports {
            connector.update(report);
        }
        connector
    }

    fn apply_result(&mut self, result: LoadResult) -> Option<FinishedLoad> {
        // A cancelled load may have ended before the rank heard of that.
        let load = self.pending_loads.get_mut(&result.load_id)?;
        load.num_loaded = load.num_loaded.min(result.num_loaded as usize);
        load.num_unreported_ranks -= 1;
        if load.num_unreported_ranks > 0 {
            return None;
        }
        let PendingLoad { sequence_id, num_loaded, .. } = self.pending_loads.remove(&result.load_id)?;
        Some(FinishedLoad { sequence_id, num_loaded })
    }
}

impl KvConnector for DiskConnector {
    fn contains(&self, key: &[u8]) -> bool {
        self.num_ranks.get(key) == Some(&self.world_size)
    }

    fn store(&mut self, sequence_id: SequenceId, block: KeyedBlock, is_new: bool) {
        if self.store_keys.insert(block.key.clone()) {
            self.transfers.stores.push(Store { sequence_id, block: Some(block), is_new });
        }
    }

    fn discard(&mut self, key: &[u8]) {
        if self.store_keys.remove(key) {
            self.transfers.stores.retain(|store| store.block.as_ref().is_some_and(|block| block.key != key));
        }
        self.transfers.discarded.push(key.to_vec());
    }

    fn start_load(&mut self, sequence_id: SequenceId, blocks: Vec<KeyedBlock>) {
        let load_id = self.next_load_id;
        self.next_load_id += 1;
        let load = PendingLoad { sequence_id, num_unreported_ranks: self.world_size, num_loaded: blocks.len() };
        self.pending_loads.insert(load_id, load);
        self.transfers.loads.push(Load { load_id, sequence_id, blocks });
    }

    fn cancel_load(&mut self, sequence_id: SequenceId) {
        self.pending_loads.retain(|_, load| load.sequence_id != sequence_id);
        self.transfers.loads.retain(|load| load.sequence_id != sequence_id);
    }

    fn take_transfers(&mut self) -> Option<KvTransfers> {
        self.store_keys.clear();
        Some(mem::take(&mut self.transfers)).filter(|transfers| *transfers != KvTransfers::default())
    }

    fn update(&mut self, report: ConnectorReport) -> Vec<FinishedLoad> {
        for key in report.added {
            *self.num_ranks.entry(key).or_default() += 1;
        }
        for key in report.removed {
            if let Some(count @ 2..) = self.num_ranks.remove(&key) {
                self.num_ranks.insert(key, count - 1);
            }
        }
        report.loads.into_iter().filter_map(|result| self.apply_result(result)).collect()
    }
}
