//! The steps that only a browser's requests need. The rules are in [`crate::rules::assets`].

use std::net::IpAddr;
use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;

use super::context::RequestContext;
use crate::rules::assets::{AssetKind, BrowserRequest, RecentPages};
use crate::rules::background::is_background;
use crate::rules::pace::RequestKind;
use crate::rules::policy::SitePolicy;
use crate::rules::refusal::{Reason, Refusal};
use crate::rules::target::Target;
use crate::support::clock;
use crate::support::lru::LruCache;

/// How many browsers' pages are remembered. A forgotten browser's assets are paced like pages.
const MAX_BROWSERS: usize = 1000;

/// The pages that each browser was sent lately. A browser is known by its client's name and its
/// address, since several machines may share one name.
pub struct PagesByBrowser(LruCache<(Arc<str>, IpAddr), Arc<Mutex<RecentPages>>>);

impl Default for PagesByBrowser {
    fn default() -> Self {
        Self(LruCache::new(MAX_BROWSERS))
    }
}

impl PagesByBrowser {
    /// Whether `request` is for a part of a page. Many scrapers copy such a request's headers to get
    /// their data. So it is one only if `browser` has loaded a page, and a script's call only just
    /// after that.
    pub fn is_asset(&self, request: &BrowserRequest, browser: &(Arc<str>, IpAddr)) -> bool {
        match request {
            BrowserRequest::Navigation => false,
            BrowserRequest::Subresource { kind, .. } => self.0.get(browser).is_some_and(|pages| {
                *kind != AssetKind::Call || pages.lock().has_open_page(clock::now())
            }),
        }
    }
}

/// Reads what a browser says that a request is for. Refuses the browser's own background requests,
/// and the kinds of asset that are skipped.
pub fn classify(
    target: &Target,
    headers: &HeaderMap,
    policy: &SitePolicy,
) -> Result<Option<BrowserRequest>, Refusal> {
    if policy.passthrough {
        return Ok(None);
    }
    if is_background(target, headers) {
        return Err(Reason::BrowserBackground.because(format!(
            "The browser made this request for itself, so it is not sent in your name. \
             If you need it, pass --passthrough {}.",
            target.origin.host
        )));
    }
    let request = BrowserRequest::of(target, headers);
    if let Some(request) = &request {
        request.check_skip(&policy.pace)?;
    }
    Ok(request)
}

impl RequestContext {
    /// If this request is a navigation, lets the assets of its page follow.
    pub fn note_page_sent(&self, status: StatusCode) {
        if self.browser_request == Some(BrowserRequest::Navigation) {
            let pages = self
                .proxy
                .pages
                .0
                .get_or_insert_with(self.browser(), Arc::default);
            pages.lock().add(clock::now(), &self.target, status);
        }
    }

    /// Whether the request is queued as an asset or as a page. An asset uses up some of what its
    /// page allows.
    pub fn claim_kind(&self) -> RequestKind {
        let url = (&self.target).into();
        let host = &self.site.scheduler.pace_key;
        if let Some(BrowserRequest::Subresource { kind, referrer }) = &self.browser_request
            && let Some(pages) = self.proxy.pages.0.get(&self.browser())
            && pages
                .lock()
                .admit(clock::now(), host, *kind, referrer.as_deref())
        {
            self.record.lock().is_paced_asset = self.site.policy.pace.skip.is_empty();
            RequestKind::Asset(url)
        } else {
            RequestKind::Page(url)
        }
    }

    fn browser(&self) -> (Arc<str>, IpAddr) {
        (self.client.name.clone(), self.credentials.source)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::kept_of;

    #[test]
    fn the_pages_of_at_most_1000_browsers_are_kept() {
        let browsers = (0..1001).map(|name| (name.to_string().into(), [127, 0, 0, 1].into()));
        assert_eq!(
            kept_of(&PagesByBrowser::default().0, browsers, &Arc::default()),
            1000
        );
    }
}
