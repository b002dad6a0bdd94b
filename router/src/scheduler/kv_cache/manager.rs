//! A sequence's blocks, of both kinds.
//!
//! Each block's worth of positions has a *lasting* block, which every later position may read. If the shards ask for
//! it, it also has a *recent* block from a pool of its own, which only the next `reach` blocks' positions read.

use super::block_pool::{BlockId, BlockPool, PrefixHash, Worth};
use crate::scheduler::Config;

/// Listed for a recent block that a prefix hit has no need of.
const NEVER_READ: BlockId = 0;

/// Prompts often differ only in a question at their end. These allow for a short one and a long one.
const QUESTION_REACHES: [usize; 2] = [1, 16];

/// What the prefix cache has of a sequence.
pub struct Hit {
    pub lasting: Vec<BlockId>,
    /// Of the last positions of `lasting`, as far back as they reach.
    recent: Vec<BlockId>,
    /// How long the hit would be if no recent block were missing.
    matched: usize,
}

pub struct Table {
    pub lasting: Vec<BlockId>,
    /// One for each of `lasting`, or none at all. The first `left_behind` are not held.
    pub recent: Vec<BlockId>,
    left_behind: usize,
    /// The lengths, in blocks, at which other sequences are likely to go on from this one.
    forks: [usize; 5],
}

pub struct Cache {
    pub lasting: BlockPool,
    pub recent: BlockPool,
    /// Zero if there are no recent blocks.
    reach: usize,
}

impl Cache {
    pub fn new(config: &Config) -> Self {
        let [lasting, recent] = [config.num_blocks, config.num_sliding_window_blocks].map(BlockPool::new);
        Self { lasting, recent, reach: config.window_blocks }
    }

    /// With no more sequences than this, each can grow once the steps in flight are committed.
    pub fn most_sequences(&self) -> usize {
        if self.reach == 0 { usize::MAX } else { self.recent.capacity() / (self.reach + 1) }
    }

    /// How many blocks the tables can grow by, as far as recent blocks go.
    pub fn recent_room(&self) -> Option<usize> {
        (self.reach > 0).then(|| self.recent.available())
    }

    /// How many blocks the tables can grow by.
    pub fn room(&self) -> usize {
        self.lasting.available().min(self.recent_room().unwrap_or(usize::MAX))
    }

    /// The longest start of `hashes` that a sequence can go on from.
    pub fn find_prefix(&self, hashes: &[PrefixHash]) -> Hit {
        let mut lasting = self.lasting.find_prefix(hashes);
        let matched = lasting.len();
        loop {
            let first = lasting.len().saturating_sub(self.reach);
            let recent = self.recent.find_prefix(&hashes[first..lasting.len()]);
            if first + recent.len() == lasting.len() {
                return Hit { lasting, recent, matched };
            }
            lasting.truncate(first + recent.len());
        }
    }

    /// Takes hold of a hit's blocks. `prompt_blocks` is the hit that the same prompt could have another time.
    pub fn open(&mut self, hit: Hit, prompt_blocks: usize) -> Table {
        hit.lasting.iter().for_each(|&block| self.lasting.share(block));
        hit.recent.iter().for_each(|&block| self.recent.share(block));
        let left_behind = if self.reach == 0 { 0 } else { hit.lasting.len() - hit.recent.len() };
        let recent = [vec![NEVER_READ; left_behind], hit.recent].concat();
        let [near, far] = QUESTION_REACHES.map(|reaches| prompt_blocks.saturating_sub(reaches * self.reach));
        let forks = [hit.lasting.len(), hit.matched, far, near, prompt_blocks];
        Table { forks, lasting: hit.lasting, recent, left_behind }
    }

    /// Adds a block, for which there must be `room`.
    pub fn grow(&mut self, table: &mut Table) {
        table.lasting.push(self.lasting.allocate());
        if self.reach > 0 {
            table.recent.push(self.recent.allocate());
        }
    }

    /// Gives up the blocks from `length` on.
    pub fn truncate(&mut self, table: &mut Table, length: usize) {
        self.lasting.release(&table.lasting.split_off(length), Worth::Keeping);
        if self.reach > 0 {
            self.recent.release(&table.recent[length.max(table.left_behind)..], Worth::Keeping);
            table.recent.truncate(length);
        }
    }

    /// Offers a full block to the prefix cache if it has a `hash`, and lets go of the recent one that is out of reach.
    pub fn complete(&mut self, table: &mut Table, index: usize, hash: Option<PrefixHash>) {
        if let Some(hash) = hash {
            self.lasting.publish(table.lasting[index], hash, Worth::Keeping);
        }
        if self.reach == 0 {
            return;
        }
        if let Some(hash) = hash {
            self.recent.publish(table.recent[index], hash, self.recent_worth(table, index));
        }
        if let Some(behind) = index.checked_sub(self.reach) {
            self.recent.release(&[table.recent[behind]], self.recent_worth(table, behind));
            table.left_behind = behind + 1;
        }
    }

    /// Keeping them all would cost the memory that having recent blocks saves.
    fn recent_worth(&self, table: &Table, index: usize) -> Worth {
        let leads_to_fork = table.forks.iter().any(|fork| (index + 1..=index + self.reach).contains(fork));
        if leads_to_fork { Worth::Keeping } else { Worth::Little }
    }

    /// Takes all that a sequence wrote or read out of the prefix cache.
    pub fn unpublish(&mut self, table: &Table, hashes: &[PrefixHash]) {
        table.lasting.iter().for_each(|&block| self.lasting.unpublish(block));
        hashes.iter().take(table.recent.len()).for_each(|hash| self.recent.forget(hash));
    }

    /// Takes the blocks with these contents out of the prefix cache.
    pub fn forget(&mut self, hashes: &[PrefixHash]) {
        for hash in hashes {
            self.lasting.forget(hash);
            self.recent.forget(hash);
        }
    }

    #[cfg(test)]
    pub fn audit<'a>(&self, tables: impl Iterator<Item = &'a Table> + Clone) {
        self.lasting.audit(tables.clone().flat_map(|table| table.lasting.iter().copied()));
        self.recent.audit(tables.flat_map(|table| table.recent[table.left_behind..].iter().copied()));
    }
}
