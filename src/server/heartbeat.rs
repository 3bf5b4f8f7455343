//! Bytes that keep a held client's read timeout from firing, without deciding its response.

use std::time::Duration;

use http::{Request, Version, header};

/// Just under the 4 s that is promised; the most hasty default, httpx's, is 5 s.
pub const INTERVAL: Duration = Duration::from_millis(3950);

/// What every response starts with.
const STATUS_LINE_START: &[u8] = b"HTTP/1.1 ";
const INTERIM_START: &[u8] = b"HTTP/1.1 100 Continue\r\nCourtesy-Held: .";
/// Clients limit a header line to 8 KiB at the least, and a head to 64 KiB.
const BEATS_A_LINE: usize = 4000;
const MAX_BEATS: usize = 60_000;

/// The clients that are known to wait through a slow `100 Continue`. Node's fetch breaks on one.
const TAKE_SLOW_100: &[&str] = &[
    "python-requests/",
    "Python-urllib/",
    "python-httpx/",
    "Wget/",
    "Java/",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HeartbeatStyle {
    /// The first nine bytes of the response, one a beat. No client minds, but they run out.
    Drip,
    /// An interim response whose last header grows by a byte a beat.
    Slow100,
}

impl HeartbeatStyle {
    pub fn for_request<B>(request: &Request<B>) -> Option<Self> {
        let headers = request.headers();
        let agent = headers
            .get(header::USER_AGENT)
            .and_then(|value| value.to_str().ok());
        let is_known = agent.is_some_and(|agent| {
            TAKE_SLOW_100.iter().any(|known| agent.starts_with(known))
                || (agent.contains("aiohttp") && !agent.starts_with("Mozilla"))
        });
        // These already give an interim response a meaning of their own.
        let awaits_interim =
            headers.contains_key(header::EXPECT) || headers.contains_key(header::UPGRADE);
        let style = if is_known && !awaits_interim {
            Self::Slow100
        } else {
            Self::Drip
        };
        (request.version() == Version::HTTP_11).then_some(style)
    }

    /// The bytes of the beat that follows `sent` others, while there are any.
    pub fn beat(self, sent: usize) -> Option<&'static [u8]> {
        match self {
            Self::Drip => STATUS_LINE_START.get(sent..=sent),
            Self::Slow100 => match sent {
                0 => Some(INTERIM_START),
                MAX_BEATS.. => None,
                _ if sent.is_multiple_of(BEATS_A_LINE) => Some(b"\r\nCourtesy-Held: ."),
                _ => Some(b"."),
            },
        }
    }

    /// How the real response follows `sent` beats: after these bytes, and less so many of its own.
    pub fn ending(self, sent: usize) -> (&'static [u8], usize) {
        match self {
            Self::Drip => (b"", sent),
            Self::Slow100 => (b"\r\n\r\n", 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_clients_get_a_slow_100() {
        let style = |agent| {
            HeartbeatStyle::for_request(
                &Request::get("/")
                    .header("user-agent", agent)
                    .body(())
                    .unwrap(),
            )
        };
        for agent in [
            "python-requests/2.34",
            "Python/3.11 aiohttp/3.14",
            "Wget/1.21",
            "Java/17",
        ] {
            assert_eq!(style(agent), Some(HeartbeatStyle::Slow100), "{agent}");
        }
        for agent in [
            "",
            "node",
            "Java-http-client/17",
            "Mozilla/5.0 python-requests/2 aiohttp",
        ] {
            assert_eq!(style(agent), Some(HeartbeatStyle::Drip), "{agent}");
        }
        assert_eq!(
            HeartbeatStyle::for_request(&Request::new(())),
            Some(HeartbeatStyle::Drip)
        );
    }

    #[test]
    fn a_slow_100_outlasts_the_longest_default_pause_within_clients_limits() {
        let beats: Vec<&[u8]> = (0..)
            .map_while(|sent| HeartbeatStyle::Slow100.beat(sent))
            .collect();
        assert!(INTERVAL * u32::try_from(beats.len()).unwrap() > Duration::from_hours(48));
        let head = beats.concat();
        assert!(
            head.len() < 64 * 1024
                && head
                    .split(|byte| *byte == b'\n')
                    .all(|line| line.len() < 8190)
        );
    }
}
