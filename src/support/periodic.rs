//! Housekeeping that runs for as long as the thing it tidies exists.

use std::sync::Arc;
use std::time::Duration;

pub fn spawn_periodic<T: Send + Sync + 'static>(
    interval: Duration,
    subject: &Arc<T>,
    chore: fn(&T),
) {
    let subject = Arc::downgrade(subject);
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(interval).await;
            let Some(subject) = subject.upgrade() else {
                return;
            };
            chore(&subject);
        }
    });
}
