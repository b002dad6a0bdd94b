//! A fake of the shards' half of the KV connector. It also asserts the rules of the transfers.
//!
//! It writes and loads only when a test says so, any number of steps late, and for one rank at a time.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use super::fake_shard::{FakeCache, GARBAGE, KvEntry};
use crate::protocol::{ConnectorReport, KeyedBlock, Load, LoadResult, StepRequest};

/// The number of reused blocks that can wait for the disk. Any further ones are dropped.
const MAX_STAGED: usize = 3;

struct PendingStore {
    block: KeyedBlock,
    /// The block's contents, if it has been reused.
    staged: Option<Vec<KvEntry>>,
}

/// One rank's connector. The ranks share the fake shard's cache, so a load that fails on one leaves garbage for all.
#[derive(Default)]
pub struct FakeDisk {
    /// A damaged file has no contents.
    pub files: BTreeMap<Vec<u8>, Option<Vec<KvEntry>>>,
    stores: VecDeque<PendingStore>,
    pub loads: VecDeque<Load>,
    pub num_loaded_blocks: usize,
    /// The reports that the router has yet to receive.
    pub reports: VecDeque<ConnectorReport>,
}

impl FakeDisk {
    /// Starts again with the same files, and returns the first report.
    pub fn restart(&mut self) -> ConnectorReport {
        *self = Self { files: mem::take(&mut self.files), ..Self::default() };
        ConnectorReport { added: self.files.keys().cloned().collect(), ..Default::default() }
    }

    /// Takes a step's transfers, before its chunks run.
    pub fn start_step(&mut self, step: &StepRequest, cache: &FakeCache) {
        let transfers = step.transfers.clone().unwrap_or_default();
        self.loads.retain(|load| !step.released.contains(&load.sequence_id));
        for key in transfers.discarded {
            self.stores.retain(|store| store.block.key != key);
            self.remove(key);
        }
        for store in transfers.stores {
            let block = store.block.unwrap();
            if store.is_new || !self.files.contains_key(&block.key) {
                self.stores.push_back(PendingStore { block, staged: None });
            }
        }
        for load in transfers.loads {
            assert!(step.admitted.iter().any(|admission| admission.sequence_id == load.sequence_id));
            for block in &load.blocks {
                self.before_overwrite(block.is_sliding_window, block.block_id, cache);
            }
            self.loads.push_back(load);
        }
        for chunk in &step.chunks {
            assert!(self.loads.iter().all(|load| load.sequence_id != chunk.sequence_id), "a chunk during a load");
            let end = (chunk.start + chunk.length + chunk.max_drafts) as usize;
            let num_written = end.div_ceil(cache.block_size) - chunk.start as usize / cache.block_size;
            for (is_sliding_window, blocks) in [(false, &chunk.new_blocks), (true, &chunk.new_sliding_window_blocks)] {
                for &block_id in blocks.iter().rev().take(num_written) {
                    self.before_overwrite(is_sliding_window, block_id, cache);
                }
            }
        }
    }

    fn before_overwrite(&mut self, is_sliding_window: bool, block_id: u32, cache: &FakeCache) {
        let mut num_staged = self.stores.iter().filter(|store| store.staged.is_some()).count();
        self.stores.retain_mut(|PendingStore { block, staged }| {
            if staged.is_some() || (block.is_sliding_window, block.block_id) != (is_sliding_window, block_id) {
                return true;
            }
            *staged = Some(cache.read(block));
            num_staged += 1;
            num_staged <= MAX_STAGED
        });
    }

    /// Writes every pending store.
    pub fn write(&mut self, cache: &FakeCache) {
        for PendingStore { block, staged } in mem::take(&mut self.stores) {
            let entries = staged.unwrap_or_else(|| cache.read(&block));
            match self.files.insert(block.key.clone(), Some(entries.clone())) {
                None => self.reports.push_back(ConnectorReport { added: vec![block.key], ..Default::default() }),
                Some(earlier) => assert!(earlier.is_none_or(|earlier| earlier == entries), "a key has two contents"),
            }
        }
    }

    /// Runs the oldest load, up to its first block that is missing or damaged.
    pub fn load(&mut self, cache: &mut FakeCache) {
        let Some(load) = self.loads.pop_front() else { return };
        let contents: Vec<_> = load.blocks.iter().map_while(|block| self.files.get(&block.key)?.clone()).collect();
        let garbage = vec![GARBAGE; cache.block_size];
        for (index, block) in load.blocks.iter().enumerate() {
            cache.write(block, contents.get(index).unwrap_or(&garbage));
        }
        if let Some(failed) = load.blocks.get(contents.len()) {
            self.remove(failed.key.clone());
        }
        self.num_loaded_blocks += contents.len();
        let result = LoadResult { load_id: load.load_id, num_loaded: contents.len() as u32 };
        self.reports.push_back(ConnectorReport { loads: vec![result], ..Default::default() });
    }

    pub fn remove(&mut self, key: Vec<u8>) {
        if self.files.remove(&key).is_some() {
            self.reports.push_back(ConnectorReport { removed: vec![key], ..Default::default() });
        }
    }
}
