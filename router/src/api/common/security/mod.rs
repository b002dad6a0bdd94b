//! Access control: who may call the server, and who shares cached prefixes with whom.

pub mod api_keys;
pub mod browser_access;
pub mod cache_salt;
