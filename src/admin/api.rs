//! `/api/v1`: hosts, an operator's overrides, and verdicts.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::warn;

use super::Admin;
use super::listing::{Listing, Page};
use super::problem::Problem;
use super::view::{HostView, RobotsView};
use crate::config::LONGEST;
use crate::proxy::Charter;
use crate::robots::{Report, RobotsCopy};
use crate::rules::host_pattern::{self, HostPattern};
use crate::rules::pace_key::Unit;
use crate::rules::target::{Host, Origin, Scheme, Target};
use crate::scheduler::Status;
use crate::support::clock::Until;
use crate::support::duration;

/// How long a verdict waits for robots.txt. Someone is waiting for it at a screen.
const CHECK_WAIT: Duration = Duration::from_secs(15);

type Answer<T> = Result<Json<T>, Problem>;
type Parameters<T> = Result<Query<T>, QueryRejection>;

fn parameters<T>(query: Parameters<T>) -> Result<T, Problem> {
    query
        .map(|query| query.0)
        .map_err(|error| Problem::bad_request(format!("{}. See docs/admin.md.", error.body_text())))
}

pub async fn hosts(State(admin): State<Arc<Admin>>, query: Parameters<Listing>) -> Answer<Page> {
    let listing = parameters(query)?;
    let fleet = admin.proxy.charter.load_full().pacer.survey().await;
    admin
        .survey(|admin| listing.page(admin, fleet))
        .await
        .map(Json)
}

/// What a path names: a host, or a `shared` group by its pattern.
struct Subject {
    name: String,
    host: Option<Host>,
    unit: Unit,
}

impl Subject {
    async fn named(name: &str, charter: &Charter) -> Result<Self, Problem> {
        if let Some(host) = host_pattern::host(name) {
            let unit = charter.unit(&host, &charter.sites.policy(&host)).await;
            return Ok(Self {
                name: host.to_string(),
                host: Some(host),
                unit,
            });
        }
        let group = HostPattern::parse(name)
            .ok()
            .map(|pattern| Unit::named(&pattern.to_string()));
        let wrong = || {
            Problem::bad_request(format!(
                "{name:?} is not a host. Write it like shop.example, with no scheme or port."
            ))
        };
        let unit = group.ok_or_else(wrong)?;
        charter.pacer.look_up(&unit).await.ok_or_else(wrong)?;
        Ok(Self {
            name: unit.to_string(),
            host: None,
            unit,
        })
    }

    /// The robots.txt copies that are at hand, without asking the site.
    async fn copies(&self, admin: &Admin, status: &Status) -> Vec<(Origin, Arc<RobotsCopy>)> {
        let (robots, mut origins) = (&admin.proxy.robots, status.origins.clone());
        if let Some(host) = &self.host {
            origins.retain(|origin| origin.host == *host || self.name == self.unit.as_str());
            let usual = [Scheme::Https, Scheme::Http].map(|scheme| Origin {
                scheme,
                host: host.clone(),
                port: scheme.default_port(),
            });
            origins.extend(
                usual
                    .into_iter()
                    .filter(|origin| !origins.contains(origin))
                    .collect::<Vec<_>>(),
            );
        }
        let mut copies = Vec::new();
        for origin in origins {
            let copy = robots.last_known(&origin).await;
            copies.extend(copy.map(|copy| (origin, copy)));
        }
        copies
    }

    async fn view(&self, admin: &Admin, status: &Status) -> Json<HostView> {
        let mut view = HostView::new(status, &admin.proxy.charter.load().sites);
        if self.name != view.host {
            view.group = Some(std::mem::replace(&mut view.host, self.name.clone()));
        }
        for (_, copy) in self.copies(admin, status).await {
            view.add_sitemaps(&copy);
        }
        Json(view)
    }
}

async fn known(admin: &Admin, name: &str) -> Result<(Subject, Status), Problem> {
    let charter = admin.proxy.charter.load_full();
    let subject = Subject::named(name, &charter).await?;
    let unknown = || {
        Problem::new(
            StatusCode::NOT_FOUND,
            format!("Nothing has been asked of {name} lately."),
        )
    };
    let status = charter
        .pacer
        .look_up(&subject.unit)
        .await
        .ok_or_else(unknown)?;
    Ok((subject, status))
}

pub async fn host(State(admin): State<Arc<Admin>>, Path(name): Path<String>) -> Answer<HostView> {
    let (subject, status) = known(&admin, &name).await?;
    Ok(subject.view(&admin, &status).await)
}

pub async fn robots(State(admin): State<Arc<Admin>>, Path(name): Path<String>) -> Answer<Value> {
    let (subject, status) = known(&admin, &name).await?;
    let (copies, charter) = (
        subject.copies(&admin, &status).await,
        admin.proxy.charter.load(),
    );
    let view = |(origin, copy): &(Origin, Arc<RobotsCopy>)| {
        RobotsView::new(origin, copy, charter.identity.name())
    };
    Ok(Json(
        json!({ "files": copies.iter().map(view).collect::<Vec<_>>() }),
    ))
}

pub async fn pause(
    State(admin): State<Arc<Admin>>,
    Path(name): Path<String>,
    body: Bytes,
) -> Answer<HostView> {
    let length = match serde_json::from_slice::<Value>(&body)
        .unwrap_or_default()
        .get("for")
    {
        Some(Value::String(text)) => duration::parse(text).ok(),
        Some(Value::Number(seconds)) => duration::seconds(&seconds.to_string()),
        _ => None,
    };
    let wrong = || {
        Problem::bad_request(r#"Say for how long, up to ten years, in a body like {"for":"1h"}."#)
    };
    let length = length
        .filter(|length| !length.is_zero() && *length <= LONGEST)
        .ok_or_else(wrong)?;
    overrule(&admin, &name, Some(length)).await
}

pub async fn resume(State(admin): State<Arc<Admin>>, Path(name): Path<String>) -> Answer<HostView> {
    overrule(&admin, &name, None).await
}

async fn overrule(admin: &Admin, name: &str, pause: Option<Duration>) -> Answer<HostView> {
    let charter = admin.proxy.charter.load_full();
    let subject = Subject::named(name, &charter).await?;
    let gate = charter.pacer.gate(subject.unit.clone())?;
    gate.catch_up().await;
    // First, so that the audit log shows it before any request that it lets go.
    admin.ledger.record_action(
        if pause.is_some() { "pause" } else { "resume" },
        &subject.name,
        pause,
    );
    if let Some(length) = pause {
        warn!("an operator has paused {} {}", gate.unit, Until(length));
        gate.pause(length);
    } else {
        warn!("an operator has resumed {}", gate.unit);
        gate.resume();
    }
    gate.stored().await;
    let status = charter
        .pacer
        .look_up(&gate.unit)
        .await
        .unwrap_or_else(|| gate.status());
    Ok(subject.view(admin, &status).await)
}

#[derive(Deserialize)]
pub struct Question {
    url: String,
}

pub async fn check(State(admin): State<Arc<Admin>>, query: Parameters<Question>) -> Answer<Report> {
    let Question { url } = parameters(query)?;
    let target = Target::parse(&url).map_err(|error| Problem::bad_request(format!("{error}.")))?;
    let (charter, host) = (admin.proxy.charter.load_full(), &target.origin.host);
    if let Err(refusal) = charter.sites.policy(host).check_block(host) {
        return Ok(Json(Report::denied(&url, &refusal)));
    }
    let site = charter.site(target.origin.clone()).await?;
    let copy = admin
        .proxy
        .robots
        .obtain(&site, CHECK_WAIT.min(site.policy.pace.max_wait))
        .await;
    Ok(Json(match copy {
        Ok(copy) => Report::new(
            &url,
            &target,
            &copy,
            (charter.identity.name(), &charter.identity.purposes),
            &site.policy,
        ),
        Err(refusal) => Report::failed(&url, &refusal),
    }))
}
