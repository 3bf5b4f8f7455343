//! Resident memory.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::contender::{Contender, Kind, UNPACED};
use crate::offline::MEDIAN_FILE;
use crate::origin::{host, robots_txt};
use crate::{Origin, client, cost, print_own, print_row};

const KIB_PER_MIB: f64 = 1024.0;

pub async fn held() {
    let origin = Origin::usual();
    let mut idle = Vec::new();
    let mut each = Vec::new();
    for contender in Contender::all(&origin).await {
        let Contender {
            kind,
            route,
            process,
            ..
        } = &contender;
        route
            .secure(host(0))
            .await
            .get(host(0), client::SOME_PAGE)
            .await;
        let before = process.memory();
        let stalled = origin.stalled.get();
        idle.push((*kind, before / KIB_PER_MIB));

        // The peers can't hold a request, so theirs wait for the site.
        let is_ours = *kind == Kind::Courtesy;
        let count = if is_ours { 10_000 } else { 1000 };
        if is_ours {
            contender
                .admin("POST /api/v1/hosts/127.0.0.1/pause", r#"{"for":"1h"}"#)
                .await;
        }
        let mut waiting = Vec::new();
        let start = Instant::now();
        while waiting.len() < count as usize {
            for mut connection in cost::tunnels(route, 100).await {
                connection.ask(host(0), "/stall").await;
                waiting.push(connection);
            }
        }
        let all_held = format!("courtesy_waiting_requests {count}\n");
        while origin.stalled.get() - stalled < count
            && !(is_ours
                && contender
                    .admin("GET /metrics", "")
                    .await
                    .contains(&all_held))
        {
            assert!(start.elapsed().as_secs() < 120, "{kind:?} lost requests");
            sleep(Duration::from_millis(100)).await;
        }
        each.push((*kind, (process.memory() - before) / f64::from(count)));
    }
    print_row("Memory, idle, MiB", &idle);
    print_row("Memory a waiting HTTPS request, KiB", &each);
}

pub async fn hosts() {
    let origin = Origin::start(&robots_txt(MEDIAN_FILE, 3));
    let courtesy = Contender::courtesy(&origin, UNPACED).await;
    client::visit_each(&courtesy.route, 0..100_000, true).await;
    assert!(
        courtesy
            .admin("GET /metrics", "")
            .await
            .contains("courtesy_known_hosts 100000\n")
    );
    print_own(
        "Memory after 100,000 HTTPS hosts, MiB",
        courtesy.process.memory() / KIB_PER_MIB,
    );
}

pub async fn million() {
    let origin = Origin::start(&robots_txt(MEDIAN_FILE, 3));
    let courtesy =
        Contender::courtesy(&origin, &format!("{UNPACED}\nserver.max_hosts = 100000")).await;
    for (hosts, so_far) in [(0..250_000, "250,000"), (250_000..1_000_000, "1,000,000")] {
        client::visit_each(&courtesy.route, hosts, false).await;
        print_own(
            &format!("Memory after {so_far} HTTP hosts with `max_hosts = 100000`, MiB"),
            courtesy.process.memory() / KIB_PER_MIB,
        );
    }
}
