//! The Lua scripts that the store runs for us.
//!
//! Each has one key where it can. While a cluster moves our slot, it refuses a script whose keys are
//! not all on one node.

use std::sync::LazyLock;

use redis::aio::MultiplexedConnection;
use redis::{RedisResult, Script};

pub static BUDGETS: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("budgets.lua")));
pub static DIRECTIVES: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("directives.lua")));
pub static EPOCH: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("epoch.lua")));
pub static EXCHANGE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("exchange.lua")));
pub static LEASE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lease.lua")));
pub static POST: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("post.lua")));

pub async fn load_all(node: &mut MultiplexedConnection) -> RedisResult<()> {
    for script in [&BUDGETS, &DIRECTIVES, &EPOCH, &EXCHANGE, &LEASE, &POST] {
        script.load_async(node).await?;
    }
    Ok(())
}
