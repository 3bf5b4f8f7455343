//! How the replicas of a fleet agree on one pace for a host.

pub mod member;
pub mod replica_state;
