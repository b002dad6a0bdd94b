//! The prefix cache: an index from the contents of a filled block to the block that holds them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use sha2::{Digest, Sha256};

use super::{BlockId, Pool};

/// The hash of a filled block. It covers the block's tokens, every token before them, and the request's cache salt.
///
/// It is cryptographic, so nobody can craft a prompt that hits another prompt's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockHash([u8; 32]);

impl BlockHash {
    /// The parent of a sequence's first block. The salt is hashed, so that no salt can pose as a prefix's hash.
    pub fn root(salt: &[u8]) -> Self {
        Self(Sha256::digest(salt).into())
    }

    /// The hash of the next block, which holds `tokens`.
    pub fn child(self, tokens: &[u32]) -> Self {
        let mut hasher = Sha256::new();
        hasher.update(self.0);
        for token in tokens {
            hasher.update(token.to_le_bytes());
        }
        Self(hasher.finalize().into())
    }

    /// The key by which a KV connector knows this block of `pool`.
    pub fn key(&self, pool: Pool) -> [u8; 32] {
        Sha256::new().chain_update([pool as u8]).chain_update(self.0).finalize().into()
    }
}

/// The prefix cache of one block pool. It lists at most one block for each hash.
#[derive(Default)]
pub struct PrefixCache {
    blocks: HashMap<BlockHash, BlockId>,
}

impl PrefixCache {
    pub fn get(&self, hash: &BlockHash) -> Option<BlockId> {
        self.blocks.get(hash).copied()
    }

    /// Returns false, and changes nothing, if the hash already has a block.
    pub fn try_insert(&mut self, hash: BlockHash, id: BlockId) -> bool {
        let Entry::Vacant(entry) = self.blocks.entry(hash) else {
            return false;
        };
        entry.insert(id);
        true
    }

    pub fn remove(&mut self, hash: &BlockHash) {
        self.blocks.remove(hash);
    }

    #[cfg(test)]
    pub fn iter(&self) -> impl Iterator<Item = (BlockHash, BlockId)> {
        self.blocks.iter().map(|(&hash, &id)| (hash, id))
    }
}
